// Many tiny matrices, in a kernel compiled for their M, N and K.
//
// The arithmetic is cheap, so what counts is how the bytes move. A block copies a GROUP of
// matrices to shared memory as one run of wide, coalesced loads that ignore where one matrix ends
// and the next begins. Each thread computes a register tile, and the results leave the same way.
#include "epilogue.cuh"

enum Order { DENSE, BY_MATRIX, BY_ELEMENT, SHARED };  // See tiny_staging.py.

// A group of one array in shared memory. Each matrix is LINES lines of LENGTH elements, as in
// memory. The pitches and the SKEW pad it against bank conflicts, or to align narrow lines.
template <class T, int LINES, int LENGTH, int ORDER, int WIDTH, bool UNALIGNED, int LINE_PITCH,
          int MATRIX_PITCH, int SKEW, int CAPACITY>
struct alignas(16) Group {
  static constexpr int SIZE = LINES * LENGTH, MATRICES = ORDER == SHARED ? 1 : GROUP;
  static constexpr bool TABULATED = CROSSES_AXES && ORDER != DENSE && ORDER != SHARED;
  T elements[CAPACITY];
  int64 offsets[TABULATED ? GROUP : 1];  // So that no element costs a division.

  static INLINE int start(int index) { return index * MATRIX_PITCH + index / WIDTH * SKEW; }
  INLINE T* matrix(int index) { return elements + (ORDER == SHARED ? 0 : start(index)); }

  INLINE void tabulate(const Problem& p, const Strides& strides, int64 first, int count) {
    for (int i = threadIdx.x; TABULATED && i < count; i += THREADS)
      offsets[i] = p.offset(strides.batch, first + i) - p.offset(strides.batch, first);
  }

  // Where they are not DENSE, a thread keeps its place along the two axes that are nearest in
  // memory while it makes FAR_STEPS steps along the third, so that a step costs only an addition.
  static constexpr int NEAR = ceil_div(ORDER == BY_ELEMENT ? GROUP : LENGTH, WIDTH);
  static constexpr int PLACES = NEAR * (ORDER == BY_ELEMENT ? LENGTH : LINES);
  static constexpr int FAR = ORDER == BY_ELEMENT ? LINES : MATRICES;
  static constexpr int FAR_THREADS = larger(1, smaller(THREADS / PLACES, FAR));
  static constexpr int FAR_STEPS = ceil_div(FAR, FAR_THREADS);
  static constexpr int ROUNDS = ORDER == DENSE ? ceil_div(GROUP * SIZE, WIDTH* THREADS)
                                               : ceil_div(PLACES, THREADS) * FAR_STEPS;

  struct Transfer {
    T *shared, *global;
    int valid;      // Elements.
    bool has_room;  // Cheaper to know than `valid`: whether `shared` is this thread's to write.
  };

  // The vector that this thread moves in one of the ROUNDS. `group` is its first matrix in memory.
  INLINE Transfer transfer(int round, const T* group, const Strides& strides, bool by_rows,
                           int count) {
    T* global = const_cast<T*>(group);
    if constexpr (ORDER == DENSE) {
      const uint32 flat = (round * THREADS + threadIdx.x) * WIDTH, within = flat % SIZE;
      const int padded =
          flat / SIZE * MATRIX_PITCH + within / LENGTH * LINE_PITCH + within % LENGTH;
      const int left = count * SIZE - int(flat);
      const int valid = SIZE % WIDTH ? smaller(WIDTH, left) : WIDTH;
      return {elements + (MATRIX_PITCH == SIZE ? flat : padded), global + flat,
              left > 0 ? valid : 0, left > 0};
    } else {
      constexpr bool BY_LINES = ORDER == BY_ELEMENT;
      const uint32 place = round / FAR_STEPS * THREADS + threadIdx.x;
      const int near = place % NEAR * WIDTH, middle = place % PLACES / NEAR, lead = place / PLACES;
      const int index = BY_LINES ? near : lead, line = BY_LINES ? lead : middle;
      const int along = BY_LINES ? middle : near, far = round % FAR_STEPS * FAR_THREADS;
      const int end = ORDER == BY_MATRIX ? count : index < count ? FAR : 0;
      const bool exists = far < (lead < FAR_THREADS ? end - lead : 0);
      const int64 line_stride = by_rows ? strides.row : strides.col;
      const int64 matrix_stride = TABULATED ? 0 : strides.batch[BATCH_RANK - 1];
      global += index * matrix_stride + line * line_stride +
                along * (by_rows ? strides.col : strides.row);
      if (TABULATED && exists) global += offsets[index + (BY_LINES ? 0 : far)];
      T* shared = elements + (start(index) + line * LINE_PITCH + along);
      return {shared + far * (BY_LINES ? LINE_PITCH : MATRIX_PITCH),
              offset_by(global, int(BY_LINES ? line_stride : matrix_stride) * int(sizeof(T)), far),
              exists * (UNALIGNED ? smaller(WIDTH, (BY_LINES ? count : LENGTH) - near) : WIDTH),
              lead < smaller(FAR_THREADS, FAR - far)};
    }
  }

  static constexpr bool SCATTERED = ORDER == BY_ELEMENT && WIDTH > 1;  // An element a matrix.

  INLINE void fetch(const T* array, int64 first, const Problem& p, const Strides& strides,
                    bool by_rows, int count) {
    const T* from = array + p.offset(strides.batch, first);
    if constexpr (UNALIGNED)
      if (reaches_end(from, array, strides, by_rows, count))
        return fetch_singly(from, strides, by_rows, count);
    fetch_vectors(from, strides, by_rows, count);
  }

  // Whether an unaligned load of this group might pass the array's last byte. All threads ask.
  INLINE bool reaches_end(const T* from, const T* array, const Strides& strides, bool by_rows,
                          int count) const {
    const auto reach = [](int size, int64 stride) { return (size - 1) * larger<int64>(stride, 0); };
    int64 last =
        ORDER == DENSE ? (GROUP - 1) * SIZE : reach(MATRICES, strides.batch[BATCH_RANK - 1]);
    for (int i = threadIdx.x; TABULATED && i < count; i += THREADS) last = larger(last, offsets[i]);
    last +=
        reach(by_rows ? LINES : LENGTH, strides.row) + reach(by_rows ? LENGTH : LINES, strides.col);
    const bool reaches = overhangs(from + last, array + strides.end);
    return TABULATED ? __syncthreads_or(reaches) : reaches;
  }

  INLINE void fetch_singly(const T* from, const Strides& strides, bool by_rows, int count) {
    NO_UNROLL
    for (int round = 0; round < ROUNDS; ++round) {
      const Transfer m = transfer(round, from, strides, by_rows, count);
      put(m, load_partial<WIDTH, true>(m.global, m.valid));
    }
  }

  static INLINE void put(const Transfer& m, const Vector<T, WIDTH>& moved) {
    if (!SCATTERED && m.has_room) store(m.shared, moved);
    UNROLL
    for (int j = 0; SCATTERED && j < WIDTH; ++j)
      if (m.has_room) m.shared[j * MATRIX_PITCH] = moved[j];
  }

  INLINE void fetch_vectors(const T* from, const Strides& strides, bool by_rows, int count) {
    constexpr int BYTES = WIDTH * sizeof(T);
    // A cp.async of 16 bytes is slow when its runs are broken by padding. It also skips the L1
    // cache, which must serve a matrix that is repeated for many in the group.
    constexpr bool IS_STREAMED = MATRIX_PITCH == SIZE && !TABULATED;
    if constexpr (BYTES >= 4 && !UNALIGNED && !SCATTERED && (IS_STREAMED || BYTES < 16)) {
      UNROLL
      for (int round = 0; round < ROUNDS; ++round)
        if (const Transfer m = transfer(round, from, strides, by_rows, count); m.valid)
          cp_async<BYTES, ORDER == BY_ELEMENT>(m.shared, m.global, m.valid * sizeof(T));
    } else {  // Many loads must be in flight before the first is waited for.
      using Moved = Vector<T, WIDTH>;
      constexpr bool MAY_BE_SHORT = SCATTERED || (ORDER == DENSE ? SIZE : LENGTH) % WIDTH;
      constexpr int IN_FLIGHT = BYTES < 4 ? 32 : !SCATTERED ? 4 : UNALIGNED ? 12 : 16;
      UNROLL
      for (int first = 0; first < ROUNDS; first += IN_FLIGHT) {
        conditional_t<(BYTES < 4), uint32, Moved> fetched[IN_FLIGHT];
        UNROLL
        for (int i = 0; i < smaller(IN_FLIGHT, ROUNDS - first); ++i) {
          const Transfer m = transfer(first + i, from, strides, by_rows, count);
          const auto* source = reinterpret_cast<const Moved*>(m.global);
          if constexpr (BYTES < 4) fetched[i] = load_narrow_if(source, m.valid == WIDTH);
          else if constexpr (UNALIGNED)
            fetched[i] =
                load_unaligned<WIDTH>(m.global, m.valid > 0, MAY_BE_SHORT ? m.valid : WIDTH);
          else fetched[i] = m.valid == WIDTH ? load<WIDTH>(m.global) : Moved{};
        }
        UNROLL
        for (int i = 0; i < smaller(IN_FLIGHT, ROUNDS - first); ++i) {
          const Transfer m = transfer(first + i, from, strides, by_rows, count);
          Moved moved;
          if constexpr (BYTES < 4) moved.words[0] = fetched[i];
          else moved = fetched[i];
          if (!UNALIGNED && m.valid % WIDTH) moved = load_partial<WIDTH, true>(m.global, m.valid);
          put(m, moved);
        }
      }
    }
  }

  INLINE void copy_out(T* to, const Strides& strides, int count) {
    UNROLL
    for (int round = 0; round < ROUNDS; ++round)
      if (const Transfer m = transfer(round, to, strides, true, count); m.valid)
        store_partial(m.global, load<WIDTH>(m.shared), m.valid);
  }
};

struct SharedStorage {
  Group<A, A_ALONG_K ? M : K, A_ALONG_K ? K : M, A_ORDER, A_COPY, A_UNALIGNED, A_LINE_PITCH,
        A_MATRIX_PITCH, A_SKEW, A_CAPACITY>
      a;
  Group<B, B_ALONG_K ? N : K, B_ALONG_K ? K : N, B_ORDER, B_COPY, B_UNALIGNED, B_LINE_PITCH,
        B_MATRIX_PITCH, B_SKEW, B_CAPACITY>
      b;
  Group<Out, M, N, OUT_ORDER, OUT_COPY, OUT_UNALIGNED, OUT_LINE_PITCH, OUT_MATRIX_PITCH, OUT_SKEW,
        OUT_CAPACITY>
      out;
};

using Rows = InterleavedTile<A, THREAD_M, DEPTH, A_ALONG_K, A_WIDTH>;
using Cols = InterleavedTile<B, THREAD_N, DEPTH, B_ALONG_K, B_WIDTH>;
constexpr int THREADS_M = ceil_div(M, THREAD_M), THREADS_N = ceil_div(N, THREAD_N);

// A register tile that overhangs its matrix reads whatever follows, for results never stored.
template <class Tile, bool ALONG_K, int PITCH, class T>
INLINE Tile read_lines(const T* matrix, int lane, int lanes, int k) {
  const Lines<T> lines = {matrix, ALONG_K ? PITCH : 1, ALONG_K ? 1 : PITCH};
  Tile tile;
  UNROLL
  for (int i = 0; i < Tile::COUNT; ++i)
    tile.runs[i].read_if(true, lines.from(Tile::position(i * Tile::RUN, lane, lanes), k));
  return tile;
}

INLINE void compute_register_tile(const Call& call, const A* a, const B* b, Out* out, int lane_m,
                                  int lane_n) {
  asm volatile("" ::: "memory");  // Or a whole shared operand would be hoisted into registers.
  Accumulator acc[THREAD_M][THREAD_N] = {};
#pragma unroll 48 / DEPTH
  for (int k = 0; k < K; k += DEPTH)
    multiply_register_tiles<DEPTH>(
        acc, read_lines<Rows, A_ALONG_K, A_LINE_PITCH>(a, lane_m, THREADS_M, k),
        read_lines<Cols, B_ALONG_K, B_LINE_PITCH>(b, lane_n, THREADS_N, k), K - k);

  UNROLL
  for (int i = 0; i < THREAD_M; ++i) {
    UNROLL
    for (int j = 0; j < THREAD_N; j += OUT_RUN) {
      const int row = Rows::position(i, lane_m, THREADS_M),
                col = Cols::position(j, lane_n, THREADS_N);
      if ((M % THREAD_M && row >= M) || (N % THREAD_N && col >= N)) continue;
      Out* to = out + row * OUT_LINE_PITCH + col;
      Vector<Out, OUT_RUN> old = {}, values = {};
      if constexpr (HAS_BETA) old = load<OUT_RUN>(to);
      UNROLL
      for (int e = 0; e < OUT_RUN; ++e)
        values.set(e, Arithmetic::finish(call, acc[i][j + e], old[e]));
      store(to, values);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    tiny(const __grid_constant__ Call call, const __grid_constant__ Problem p) {
  griddepcontrol_wait();
  auto& [a, b, out] = dynamic_shared<SharedStorage>();
  // Unless groups cross axes, they walk the last one, and start afresh at each end of it.
  const int64 walked = CROSSES_AXES ? p.count : p.batch[BATCH_RANK - 1];
  uint32 walk = BATCH_RANK > 1 ? blockIdx.x : 0;
  const int64 along =
      int64(BATCH_RANK > 1 ? take(walk, uint32(ceil_div(walked, GROUP))) : blockIdx.x) * GROUP;
  const int64 first = walk * walked + along;
  const int count = valid_count(along, walked, GROUP);
  Out* const results = call.out + p.offset(p.out.batch, first);
  if constexpr (CROSSES_AXES) {
    a.tabulate(p, p.a, first, count), b.tabulate(p, p.b, first, count);
    out.tabulate(p, p.out, first, count);
    __syncthreads();
  }
  a.fetch(call.a, first, p, p.a, A_ALONG_K, count);
  b.fetch(call.b, first, p, p.b, !B_ALONG_K, count);
  if constexpr (HAS_BETA) out.fetch(call.out, first, p, p.out, true, count);
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();

  NO_UNROLL
  for (uint32 tile = threadIdx.x; tile < count * THREADS_M * THREADS_N; tile += THREADS) {
    const int index = tile / (THREADS_M * THREADS_N);
    compute_register_tile(call, a.matrix(index), b.matrix(index), out.matrix(index),
                          tile / THREADS_N % THREADS_M, tile % THREADS_N);
  }
  __syncthreads();

  out.copy_out(results, p.out, count);
}
