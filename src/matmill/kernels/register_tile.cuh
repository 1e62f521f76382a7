// Register tiles: a thread's own small rectangle of an operand, loaded straight into registers.
#include "vectors.cuh"

// An operand as lines (rows of A, or columns of B) that run along K. Strides are in elements.
template <class T>
struct Lines {
  const T* first;
  int64 line_stride, k_stride;

  INLINE Lines from(int64 line, int64 k) const {
    return {first + line * line_stride + k * k_stride, line_stride, k_stride};
  }
  INLINE Vector<T, 1> load_if(bool inside, int64 line, int64 k) const {
    return inside ? load<1>(from(line, k).first) : Vector<T, 1>{};
  }
};

// One axis of an operand that is made of several, which no single stride walks.
template <int RANK>
struct Nest {
  int64 sizes[RANK], strides[RANK];

  INLINE int64 offset(uint32 index) const {
    int64 total = 0;
    UNROLL
    for (int axis = RANK - 1; axis > 0; index /= uint32(sizes[axis--]))
      total += index % uint32(sizes[axis]) * strides[axis];
    return total + index * strides[0];
  }
};

// The same as Lines, for an operand of einsum that would otherwise be permuted first.
template <class T, int RANK>
struct NestedLines {
  const T* first;
  const Nest<RANK>* nests;  // Of lines, and of K.
  uint32 line, k;

  INLINE NestedLines from(int64 lines, int64 depth) const {
    return {first, nests, line + uint32(lines), k + uint32(depth)};
  }
  INLINE Vector<T, 1> load_if(bool inside, int lines, int depth) const {
    const T* element = first + nests[0].offset(line + lines) + nests[1].offset(k + depth);
    return inside ? load<1>(element) : Vector<T, 1>{};
  }
};

// Loads are WIDTH elements wide, and lie ALONG_K or across it. Unless they are UNALIGNED, each
// starts on a multiple of its size.
template <class T, int LINES, int DEPTH, bool ALONG_K, int WIDTH, bool UNALIGNED = false>
struct RegisterTile {
  static constexpr int OUTER = ALONG_K ? LINES : DEPTH, INNER = ALONG_K ? DEPTH : LINES;
  Vector<T, WIDTH> vectors[OUTER][INNER / WIDTH];

  INLINE T at(int line, int k) const {
    const int outer = ALONG_K ? line : k, inner = ALONG_K ? k : line;
    return vectors[outer][inner / WIDTH][inner % WIDTH];
  }

  // The bytes of one line from `k` to `k + 3`, as a word. Any past DEPTH are zero.
  INLINE uint32 four_bytes(int line, int k) const {
    if constexpr (!ALONG_K) {
      uint32 words[4] = {};
      UNROLL
      for (int i = 0; i < smaller(4, DEPTH - k); ++i)
        words[i] = vectors[k + i][line / WIDTH].words[line % WIDTH / 4];
      return gather_bytes(words, line % smaller(WIDTH, 4));
    } else if constexpr (WIDTH < 4) {
      uint32 word = 0;
      UNROLL
      for (int i = 0; i < smaller(4, DEPTH - k); i += WIDTH)
        word |= uint32(vectors[line][(k + i) / WIDTH].words[0]) << 8 * i;
      return word;
    } else {
      return vectors[line][k / WIDTH].words[k % WIDTH / 4];
    }
  }

  // Reads all of it, or zeros. There is no branch, so that many such reads can be in flight
  // together.
  INLINE void read_if(bool inside, Lines<T> source) {
    fill(source, [&](const T* from, int, int) {
      if constexpr (UNALIGNED) return load_unaligned<WIDTH>(from, inside);
      else return inside ? load<WIDTH>(from) : Vector<T, WIDTH>{};
    });
  }

  // What lies past `lines` or `depth` reads as zero.
  INLINE void read(Lines<T> source, int lines, int depth) {
    if (!UNALIGNED && lines == LINES && depth == DEPTH) return read_if(true, source);
    const int outer_end = ALONG_K ? lines : depth, inner_end = ALONG_K ? depth : lines;
    fill(source, [&](const T* from, int i, int j) {
      return load_partial<WIDTH, UNALIGNED>(from, i < outer_end ? inner_end - j : 0);
    });
  }

  template <int RANK>
  INLINE void read(NestedLines<T, RANK> source, int lines, int depth) {
    UNROLL
    for (int i = 0; i < LINES * DEPTH; ++i) {
      const int line = i / DEPTH, k = i % DEPTH;
      vectors[ALONG_K ? line : k][ALONG_K ? k : line] =
          source.load_if(line < lines && k < depth, line, k);
    }
  }

 private:
  template <class Fetch>
  INLINE void fill(Lines<T> source, Fetch fetch) {
    const int64 outer_stride = ALONG_K ? source.line_stride : source.k_stride;
    const int64 inner_stride = WIDTH > 1 ? 1 : ALONG_K ? source.k_stride : source.line_stride;
    UNROLL
    for (int i = 0; i < OUTER; ++i) {
      UNROLL
      for (int j = 0; j < INNER; j += WIDTH)
        vectors[i][j / WIDTH] = fetch(source.first + i * outer_stride + j * inner_stride, i, j);
    }
  }
};

// A register tile whose lines are interleaved with those of other threads, so that loads coalesce.
// Neighbouring threads take neighbouring runs of lines. A run is as wide as one load where memory
// runs across K, and is one line otherwise.
template <class T, int LINES, int DEPTH, bool ALONG_K, int WIDTH, bool UNALIGNED = false>
struct InterleavedTile {
  static constexpr int RUN = ALONG_K ? 1 : WIDTH, COUNT = LINES / RUN;
  RegisterTile<T, RUN, DEPTH, ALONG_K, WIDTH, UNALIGNED> runs[COUNT];

  INLINE T at(int line, int k) const { return runs[line / RUN].at(line % RUN, k); }
  INLINE uint32 four_bytes(int line, int k) const {
    return runs[line / RUN].four_bytes(line % RUN, k);
  }

  // Where line i of thread number `lane`, of `lanes`, lies among all their lines.
  static INLINE int position(int i, int lane, int lanes) {
    return (i / RUN * lanes + lane) * RUN + i % RUN;
  }
};
