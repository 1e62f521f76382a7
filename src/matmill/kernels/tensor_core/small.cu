// Dense batches of small 16-bit matrices on tensor cores, at any sizes and alignment.
//
// Lines of odd length are slow to load one by one, and ldmatrix cannot read them. So a block copies
// a group of matrices to shared memory as one run, and there shifts each line onto a vector's
// boundary. The results leave as one run too. Blocks are persistent, and fetch their next group
// while they multiply. Each warp takes a tile of TILE_M × TILE_N results at a time.
#include "../epilogue.cuh"

constexpr int VECTOR = 8, CACHE_LINE = 64, STEP = 16;  // In elements.
using Halves = Vector<Out, VECTOR>;                    // The three arrays have one type.
using Sums = float[TILE_M / 16][TILE_N / 8][4];

struct Buffers {
  int64 group;                                     // The matrices that a block takes at a time.
  int64 gap;                                       // The elements between two rows of results.
  int64 a_run, a_lines, b_run, b_lines, out_rows;  // The byte at which each begins.
};

INLINE Halves* shared_vectors(uint32 byte) {
  return reinterpret_cast<Halves*>(&dynamic_shared<uint8>() + byte);
}

// Divides in one multiplication. The dividend times the divisor must be under 2³¹.
struct Divisor {
  const uint32 value, reciprocal = 0x80000000 / value + 1;
  INLINE uint32 quotient(uint32 dividend) const { return __umulhi(2 * dividend, reciprocal); }
};

// Calls put(i, get(i)) from `begin` to `end`, in twos so that one's wait hides the other's.
// Thread t takes the i for which i % THREADS is t. `begin` is under THREADS.
template <class Get, class Put>
INLINE void move_in_twos(uint32 begin, uint32 end, Get get, Put put) {
  uint32 i = threadIdx.x < begin ? threadIdx.x + THREADS : threadIdx.x;
  NO_UNROLL
  for (; i + THREADS < end; i += 2 * THREADS) {
    const auto first = get(i), second = get(i + THREADS);
    put(i, first), put(i + THREADS, second);
  }
  if (i < end) put(i, get(i));
}

// Neighbouring elements of global memory, counted from the start of their first cache line.
struct Run {
  int begin, end;
  Out* const elements;
  Halves* const vectors = reinterpret_cast<Halves*>(elements);

  INLINE Run(const Out* first, int size)
      : begin(reinterpret_cast<uint64>(first) / sizeof(Out) % CACHE_LINE),
        end(begin + size),
        elements(const_cast<Out*>(first) - begin) {}

  // Moves the vectors that lie wholly within it, and the other elements one by one.
  template <class Get, class Put, class MoveElement>
  INLINE void move(Get get, Put put, MoveElement move_element) const {
    const int head = ceil_div(begin, VECTOR), tail = larger(head, end / VECTOR);
    move_in_twos(head, tail, get, put);
    const int i = threadIdx.x + (threadIdx.x < VECTOR ? head - 1 : tail - 1) * VECTOR;
    if (threadIdx.x < 2 * VECTOR && i >= begin && i < end) move_element(i);
  }
};

// Reads a vector that begins at any element.
INLINE Halves load_shifted(const Halves* vectors, uint32 element) {
  const Halves low = vectors[element / VECTOR];
  const Halves high = element % VECTOR ? vectors[element / VECTOR + 1] : Halves{};
  uint32 words[8];
  UNROLL
  for (int i = 0; i < 8; ++i) words[i] = i < 4 ? low.words[i] : high.words[i - 4];
  UNROLL
  for (int i = 0; i < 6; ++i) words[i] = element & 4 ? words[i + 2] : words[i];
  UNROLL
  for (int i = 0; i < 5; ++i) words[i] = element & 2 ? words[i + 1] : words[i];
  Halves shifted;
  UNROLL
  for (int i = 0; i < 4; ++i)
    shifted.words[i] = __byte_perm(words[i], words[i + 1], element & 1 ? 0x5432 : 0x3210);
  return shifted;
}

// Each matrix is `lines` lines of `length` elements, as in memory.
template <int TILE, bool ALONG_K, bool IS_B>
struct Operand {
  const Out* const array;
  const int64 end;
  const uint32 side, k;
  Halves *const fetched, *const aligned;
  const uint32 lines = ALONG_K ? side : k, length = ALONG_K ? k : side, size = side * k;
  const Divisor line_vectors{ceil_div(length, VECTOR)};
  const uint32 pitch = line_vectors.value | 1;  // Odd, to spread eight lines over all the banks.

  // Starts to copy these matrices. Only whole vectors are copied without a wait, so it takes a few
  // more elements at each end, where the array has them.
  INLINE void fetch(int64 first, int count) const {
    Run run(array + first * size, count * size);
    if (first * size >= VECTOR) run.begin &= -VECTOR;
    if ((first + count) * size + VECTOR <= end) run.end += -run.end & VECTOR - 1;
    run.move([&](int i) { return run.vectors + i; },
             [&](int i, const Halves* from) { cp_async<sizeof(Halves)>(fetched + i, from); },
             [&](int i) { reinterpret_cast<Out*>(fetched)[i] = run.elements[i]; });
  }

  INLINE void align_lines(int64 first, int count) const {
    const uint32 begin = Run(array + first * size, 0).begin, vectors = line_vectors.value;
    const uint32 overlap = vectors * VECTOR - length;
    const auto line_of = [&](uint32 i) { return line_vectors.quotient(i); };
    move_in_twos(
        0, count * lines * vectors,
        [&](uint32 i) { return load_shifted(fetched, begin + i * VECTOR - line_of(i) * overlap); },
        [&](uint32 i, Halves values) { aligned[i + line_of(i) * (pitch - vectors)] = values; });
  }

  // Reads a step of K for a tile. `mma` takes the quarters of 16 lines by 16 of K down the lines
  // first for A, and along K first for B. What lies past the last line reaches no stored sum. What
  // lies past `depth` becomes zero.
  INLINE void read(uint32 (&fragments)[TILE / 16][4], int matrix, int line, int start,
                   int depth) const {
    const int lane = threadIdx.x % 32;
    line += 8 * (lane >> (IS_B ? 4 : 3) & 1), start += 8 * (lane >> (IS_B ? 3 : 4) & 1);
    const Halves* from = aligned + (matrix * lines + (ALONG_K ? line : start) + lane % 8) * pitch +
                         uint32(ALONG_K ? start : line) / VECTOR;
    UNROLL
    for (int i = 0; i < TILE / 16; ++i) {
      ldmatrix_x4<!ALONG_K>(fragments[i], from + i * (ALONG_K ? 16 * pitch : 16 / VECTOR));
      UNROLL
      for (int j = 0; j < 4 && depth < STEP; ++j) {
        const int kept = depth - 8 * (IS_B ? j % 2 : j / 2) - lane % 4 * 2;
        fragments[i][j] &= kept > 1 ? ~0u : kept > 0 ? 0xffff : 0;
      }
    }
  }
};

// A group's results. Each lies as far from a vector's boundary as it does in global memory. Gaps of
// whole vectors spread the rows over the banks. A gap begins with a copy of the next row's first
// elements, for the vector that runs on into that row.
struct Results {
  const Call& call;
  const uint32 m, gap;
  const Divisor n;
  Halves* const buffer;
  Out* const rows = reinterpret_cast<Out*>(buffer) + gap;

  INLINE Run run_of(int64 first, int count) const {
    return Run(call.out + first * m * n.value, count * m * n.value);
  }

  INLINE void put(const Sums& sums, int64 first, int matrix, uint32 row, uint32 col) const {
    row += threadIdx.x % 32 / 4, col += threadIdx.x % 4 * 2;
    const int pitch = n.value + gap, valid = n.value - col;
    Out* to = rows + run_of(first, 0).begin + (matrix * m + row) * pitch + col;
    UNROLL
    for (int i = 0; i < TILE_M / 8 && row + 8 * i < m; ++i, to += 8 * pitch) {
      UNROLL
      for (int j = 0; j < TILE_N / 4; j += OUT_WIDTH) {
        Vector<Out, OUT_WIDTH> values = {};
        UNROLL
        for (int e = 0; e < OUT_WIDTH; ++e)
          values.set(e, Arithmetic::finish(call, sums[i / 2][j / 2][i % 2 * 2 + j % 2 + e], Out{}));
        const int across = j / 2 * 8 + j % 2;
        if (across < valid) store(to + across, values);
        if (j < 2 && col < VECTOR) store(to - gap + across, values);
      }
    }
  }

  INLINE void copy_out(int64 first, int count) const {
    const Run run = run_of(first, count);
    const auto staged = [&](int i) { return rows + i + n.quotient(i - run.begin) * gap; };
    run.move([&](int i) { return load<VECTOR>(staged(i * VECTOR)); },
             [&](int i, Halves values) { run.vectors[i] = values; },
             [&](int i) { run.elements[i] = *staged(i); });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    small(const __grid_constant__ Call call, const __grid_constant__ Problem p,
          const __grid_constant__ Buffers buffers) {
  const uint32 m = p.m, n = p.n, k = p.k;
  const Operand<TILE_M, A_ALONG_K, false> a{
      call.a, p.a.end, m, k, shared_vectors(buffers.a_run), shared_vectors(buffers.a_lines)};
  const Operand<TILE_N, B_ALONG_K, true> b{
      call.b, p.b.end, n, k, shared_vectors(buffers.b_run), shared_vectors(buffers.b_lines)};
  const Results results{call, m, uint32(buffers.gap), {n}, shared_vectors(buffers.out_rows)};
  const Divisor across{ceil_div(n, TILE_N)}, tiles{ceil_div(m, TILE_M) * across.value};

  const auto multiply_tile = [&](int64 first, uint32 tile) {
    const uint32 matrix = tiles.quotient(tile), within = tile - matrix * tiles.value;
    const uint32 down = across.quotient(within);
    const int row = down * TILE_M, col = (within - down * across.value) * TILE_N;
    Sums sums = {};
    const auto multiply_step = [&](int start, int depth) {
      uint32 x[TILE_M / 16][4], y[TILE_N / 16][4];
      a.read(x, matrix, row, start, depth), b.read(y, matrix, col, start, depth);
      UNROLL
      for (int i = 0; i < TILE_M / 16; ++i) {
        UNROLL
        for (int j = 0; j < TILE_N / 8; ++j) {
          const uint32* pair = y[j / 2] + j % 2 * 2;
          mma_half<is_same<Out, bfloat16>>(sums[i][j], x[i], {pair[0], pair[1]});
        }
      }
    };
    uint32 start = 0;
#pragma unroll 2
    for (; start + STEP <= k; start += STEP) multiply_step(start, STEP);
    if (start < k) multiply_step(start, k % STEP);
    results.put(sums, first, matrix, row, col);
  };
  const auto fetch = [&](int64 first, int count) {
    if (count) a.fetch(first, count), b.fetch(first, count);
    cp_async_commit();
  };

  griddepcontrol_wait();
  int64 first = blockIdx.x * buffers.group;
  int count = valid_count(first, p.count, buffers.group);
  fetch(first, count);
  cp_async_wait<0>();
  __syncthreads();
  while (count) {
    const int64 next = first + gridDim.x * buffers.group;
    const int next_count = valid_count(next, p.count, buffers.group);
    a.align_lines(first, count), b.align_lines(first, count);
    __syncthreads();
    fetch(next, next_count);
    for (uint32 tile = threadIdx.x / 32; tile < count * tiles.value; tile += THREADS / 32)
      multiply_tile(first, tile);
    cp_async_wait<0>();
    __syncthreads();
    results.copy_out(first, count);
    first = next, count = next_count;
  }
}
