// Brings one operand to the tensor cores, DEPTH words of K at a time: from global memory to
// registers, from there to planes of words in shared memory, and from there to a warp's fragments.
#include "words.cuh"

constexpr int PLANES = Words::PLANES, PER_WORD = Words::PER_WORD, STEP = DEPTH * PER_WORD;

// Words lie as the elements do in memory. The padding spreads a fragment over all the banks.
template <int LINES, bool ALONG_K>
struct alignas(16) SharedTile {
  static constexpr int SECTOR = 32 / sizeof(Word);
  static constexpr int PITCH = ALONG_K ? DEPTH + 4 : (LINES / SECTOR | 1) * SECTOR;
  Word words[PLANES][(ALONG_K ? LINES : DEPTH) * PITCH];

  INLINE Word& at(int plane, int line, int word) {
    return words[plane][ALONG_K ? line * PITCH + word : word * PITCH + line];
  }

  // Reads this lane's share of 8 lines (COUNT = 2) or 16 (COUNT = 4), 8 words deep.
  template <int COUNT>
  INLINE void read_fragments(Word (&fragments)[PLANES][COUNT], int line, int word, int planes) {
    const int lane = threadIdx.x % 32;
    UNROLL
    for (int plane = 0; plane < planes; ++plane) {
      if constexpr (ALONG_K && COUNT == 4 && sizeof(Word) == 4) {
        ldmatrix_x4(fragments[plane], &at(plane, line + lane % 16, word + lane / 16 * 4));
      } else {
        UNROLL
        for (int i = 0; i < COUNT; ++i)
          fragments[plane][i] = at(plane, line + lane / 4 + i % (COUNT / 2) * 8,
                                   word + lane % 4 + i / (COUNT / 2) * 4);
      }
    }
  }

  // An outlier that stays whole takes a word of a plane for each 4 of its bytes.
  template <class T>
  INLINE T whole(int line, int k) {
    Vector<Word, sizeof(T) / 4> parts;
    UNROLL
    for (int i = 0; i < sizeof(T) / 4; ++i)
      parts.set(i, at(k % PER_WORD * (sizeof(T) / 4) + i, line, k / PER_WORD));
    return bit_cast<T>(parts);
  }
};

// WIDTH neighbours in memory, as loaded. Unless they are ALIGNED, narrow ones are loaded as the
// words that hold them. Shifting those into place is left for later, so as not to wait for them.
template <class T, int WIDTH, bool ALIGNED>
struct Run {
  using Elements = Vector<T, WIDTH>;
  using Unit = typename Elements::Word;
  static constexpr bool NEEDS_SHIFT = !ALIGNED && sizeof(T) < 4;
  static constexpr int UNITS = WIDTH / Elements::PER_WORD;
  Elements loaded;
  Unit extra;

  // Loads the first `valid`, if `row < rows`. Where they are ALIGNED, that is all of them or none.
  template <class Read>
  INLINE void fetch(const uint8* from, int skipped, int valid, int row, int rows, Read read) {
    if constexpr (ALIGNED) {
      loaded = row < rows ? load<WIDTH>(reinterpret_cast<const T*>(from)) : Elements{};
    } else {
      const auto* units = reinterpret_cast<const Unit*>(from);
      UNROLL
      for (int i = 0; i < UNITS + NEEDS_SHIFT; ++i) {
        const bool exists = row < (i * Elements::PER_WORD < skipped + valid ? rows : 0);
        (i < UNITS ? loaded.words[i] : extra) = exists ? read(units + i) : Unit{};
      }
    }
  }

  // The elements in place, with zeros after the first `kept`.
  INLINE Elements elements(int skipped, int kept) const {
    Elements shifted = loaded;
    if constexpr (NEEDS_SHIFT) {
      UNROLL
      for (int i = 0; i < UNITS; ++i) {
        const uint64 both =
            uint64(i + 1 < UNITS ? loaded.words[i + 1] : extra) << 32 | loaded.words[i];
        const int bits = 8 * larger(0, smaller(kept * int(sizeof(T)) - 4 * i, 4));
        shifted.words[i] = uint32(both >> 8 * sizeof(T) * skipped) & uint32((1ull << bits) - 1);
      }
    }
    return shifted;
  }
};

// A thread takes register tiles that make whole words: one run ALONG_K, or PER_WORD runs across it.
// Neighbouring threads take neighbouring runs.
template <class T, int LINES, bool ALONG_K, int WIDTH, bool ALIGNED>
struct TileLoader {
  static constexpr int RUNS = ALONG_K ? 1 : PER_WORD, WORDS = ALONG_K ? WIDTH / PER_WORD : WIDTH;
  static constexpr int ROW_THREADS = (ALONG_K ? STEP : LINES) / WIDTH,
                       OUTER = ALONG_K ? LINES : DEPTH;
  static constexpr int ROW_STEP = THREADS / ROW_THREADS, LOADS = ceil_div(OUTER, ROW_STEP);
  // Rows after which a run begins at the same place in its first word.
  static constexpr uint32 PERIOD = ALIGNED || sizeof(T) >= 4 ? 1 : 4 / sizeof(T);

  const int inner = threadIdx.x % ROW_THREADS, outer = threadIdx.x / ROW_THREADS;
  int stride;  // From a run to the one below it.
  const T* first;
  int lines;
  Run<T, WIDTH, ALIGNED> fetched[LOADS][RUNS];

  INLINE void seek(Lines<T> matrix, int line, int64 all_lines, int k) {
    stride = ALONG_K ? matrix.line_stride : matrix.k_stride;
    first = matrix.first + int64((ALONG_K ? line : k) + outer * RUNS) * stride +
            ((ALONG_K ? k : line) + inner * WIDTH);
    lines = valid_count(line, all_lines, LINES);
  }

  INLINE void advance() { first += ALONG_K ? STEP : int64(stride) * STEP; }

  // What lies past `depth` is zero. What lies past the last line reaches no stored sum.
  // `end` is that of the whole array.
  INLINE void fetch(int depth, const T* end) {
    const int valid = (ALONG_K ? depth : lines) - inner * WIDTH;
    const bool is_needed = valid > 0 && has(0);
    const int rows = is_needed ? (ALONG_K ? lines : depth) - outer * RUNS : 0;
    if constexpr (Run<T, WIDTH, ALIGNED>::NEEDS_SHIFT)  // Its extra word holds element WIDTH.
      if (overhangs(first + int64(rows - 1) * larger(stride, 0) + WIDTH, end))
        return fetch_runs(valid, rows, [end, last = last_word(end)](const uint32* word) {
          return overhangs(reinterpret_cast<const T*>(word), end) ? last : *word;
        });
    fetch_runs(valid, rows, [](const auto* unit) { return *unit; });
  }

  // Stores what was fetched, cut into planes or left WHOLE.
  template <bool WHOLE, class OutlierCheck>
  INLINE void store_shared(SharedTile<LINES, ALONG_K>& tile, int depth, OutlierCheck& check) const {
    UNROLL
    for (int i = 0; i < LOADS; ++i) {
      Vector<T, WIDTH> runs[RUNS];
      UNROLL
      for (int j = 0; j < RUNS; ++j)
        runs[j] = fetched[i][j].elements(skipped(i * ROW_STEP * RUNS + j),
                                         ALONG_K ? depth - inner * WIDTH : WIDTH);
      Vector<Word, WORDS> planes[PLANES];
      UNROLL
      for (int word = 0; word < WORDS; ++word) {
        T elements[PER_WORD];
        UNROLL
        for (int j = 0; j < PER_WORD; ++j) {
          elements[j] = ALONG_K ? runs[0][word * PER_WORD + j] : runs[j][word];
          if constexpr (Words::SURVEYED && !WHOLE) check.see(elements[j]);
        }
        UNROLL
        for (int plane = 0; plane < (WHOLE ? sizeof elements / 4 : PLANES); ++plane) {
          if constexpr (WHOLE)
            memcpy(&planes[plane].words[word], reinterpret_cast<uint8*>(elements) + 4 * plane, 4);
          else if constexpr (ALONG_K && PLANES == 1) planes[0].words[word] = runs[0].words[word];
          else planes[plane].words[word] = Words::cut(elements, plane);
        }
      }
      UNROLL
      for (int plane = 0; plane < (WHOLE ? PER_WORD * sizeof(T) / 4 : PLANES); ++plane)
        if (has(i))
          store(tile.words[plane] + (outer + i * ROW_STEP) * tile.PITCH + inner * WORDS,
                planes[plane]);
    }
  }

 private:
  template <class Read>
  INLINE void fetch_runs(int valid, int rows, Read read) {
    UNROLL
    for (int i = 0; i < LOADS; ++i) {
      UNROLL
      for (int j = 0; j < RUNS; ++j) {
        const int row = i * ROW_STEP * RUNS + j;
        const int like = row % PERIOD;
        const auto* base = reinterpret_cast<const uint8*>(first + (like * stride - skipped(like)));
        const uint8* from = offset_by(base, stride * int(sizeof(T)), row - like);
        fetched[i][j].fetch(from, skipped(like), valid, row, rows, read);
      }
    }
  }

  // Elements that come before a run in its first word.
  INLINE int skipped(int row) const {
    return (uint32(reinterpret_cast<uint64>(first)) / sizeof(T) + row % PERIOD * stride) % PERIOD;
  }

  // The threads need not divide the tile evenly.
  INLINE bool has(int i) const {
    return (THREADS % ROW_THREADS == 0 || outer < ROW_STEP) &&
           ((i + 1) * ROW_STEP <= OUTER || outer + i * ROW_STEP < OUTER);
  }
};
