// The tensor-core main loop for every card: ldmatrix and mma.sync.
//
// Each warp has WARP_M × WARP_N of the tile. While they multiply one step of K, the next ones are
// on their way: by cp.async, or on TURING, which lacks that, through registers. A step is four
// chunks of K, each of which is several bands of 16 rows. Fragments are loaded one band ahead.
#include "../sectors.cuh"
#include "scheme.cuh"

constexpr int WARPS_N = TILE_N / WARP_N;
static_assert(TILE_M / WARP_M * WARPS_N * 32 == THREADS);

struct Stage {
  uint8 a[TILE_M * STEP_BYTES], b[TILE_N * STEP_BYTES];
};

// The lines of one operand that one tile needs.
template <int LINES>
struct TileLoader {
  static constexpr int LINE_STEP = THREADS / 8, LOADS = LINES / LINE_STEP;
  const uint8* first;  // This thread's 16 bytes of its first line.
  const Planes& planes;
  int lines;  // From that one on.
  Vector<uint8, 16> held[TURING ? LOADS : 1];

  INLINE TileLoader(const uint8* matrix, const Planes& planes, int line, int64 all_lines)
      : first(matrix + (line + threadIdx.x / 8) * planes.pitch + threadIdx.x % 8 * 16),
        planes(planes),
        lines(valid_count(line + threadIdx.x / 8, all_lines, LINES)) {}

  // Starts to bring a step. Past K it is zeros; past the last line it reaches no stored sum.
  INLINE void fetch(uint8* tile, int plane, int step, int64 line_bytes) {
    const int64 byte = int64(step) * STEP_BYTES;
    const int valid = valid_count(byte + threadIdx.x % 8 * 16, line_bytes, 16);
    const uint8* from = first + plane * planes.plane_stride + byte;
    const int64 stride = LINE_STEP * planes.pitch;
    if constexpr (TURING) {
      UNROLL
      for (int i = 0; i < LOADS; ++i, from += stride)
        held[i] = valid == 16 && i * LINE_STEP < lines ? load<16>(from) : Vector<uint8, 16>{};
      if (valid % 16) fetch_end(from - LOADS * stride, stride, valid);
    } else if (valid == 16) {
      UNROLL
      for (int i = 0; i < LOADS; ++i, from += stride)
        if (i * LINE_STEP < lines) cp_async<16>(place(tile, i), from);
    } else {
      NO_UNROLL
      for (int i = 0; i * LINE_STEP < lines; ++i, from += stride)
        cp_async<16>(place(tile, i), from, valid);
    }
  }

  INLINE void land(uint8* tile) const {
    UNROLL
    for (int i = 0; TURING && i < LOADS; ++i) store(place(tile, i), held[i]);
  }

 private:
  static INLINE uint8* place(uint8* tile, int i) {
    return tile + swizzled(threadIdx.x / 8, threadIdx.x % 8) + i * LINE_STEP * STEP_BYTES;
  }

  INLINE void fetch_end(const uint8* from, int64 stride, int valid) {
    UNROLL
    for (int i = 0; i < LOADS; ++i, from += stride) {
      uint64 low = 0, high = 0;
      NO_UNROLL
      for (int byte = i * LINE_STEP < lines ? valid - 1 : -1; byte >= 0; --byte)
        high = high << 8 | low >> 56, low = low << 8 | from[byte];
      held[i] = bit_cast<Vector<uint8, 16>>(Vector<uint64, 2>{low, high});
    }
  }
};

struct MainLoop {
  static constexpr int MMAS_M = WARP_M / 16, MMAS_N = WARP_N / 8,
                       ACCUMULATORS = 4 * MMAS_M * MMAS_N;
  TileLoader<TILE_M> a;
  TileLoader<TILE_N> b;
  int64 line_bytes;
  const int lane = threadIdx.x % 32;
  const int row = threadIdx.x / 32 / WARPS_N * WARP_M, col = threadIdx.x / 32 % WARPS_N * WARP_N;
  uint32 acc[ACCUMULATORS] = {};

  INLINE int row_of(int i) const { return row + i / 4 / MMAS_N * 16 + i / 2 % 2 * 8 + lane / 4; }
  INLINE int col_of(int i) const { return col + i / 4 % MMAS_N * 8 + lane % 4 * 2 + i % 2; }

  // With PROMOTE, each instruction sums from zero, and its result is added on CUDA cores.
  template <class X, class Y, bool PROMOTE = false>
  INLINE void run(int a_plane, int b_plane, int first, int last) {
    Stage* stages = &dynamic_shared<Stage>();
    uint32 x[2][4], y[2][MMAS_N / 2][4];
    int reading = 0, filling = 0;
    const auto fetch = [&](int step) {
      if (step >= last) return;
      a.fetch(stages[filling].a, a_plane, step, line_bytes);
      b.fetch(stages[filling].b, b_plane, step, line_bytes);
    };
    const auto commit = [&] {
      a.land(stages[filling].a), b.land(stages[filling].b);
      if (!TURING) cp_async_commit();
      filling = filling + 1 == STAGES ? 0 : filling + 1;
    };
    const auto begin_step = [&] {
      if (!TURING) cp_async_wait<STAGES - 2>();
      __syncthreads();
      read_a(x[0], stages[reading], 0, 0), read_b(y[0], stages[reading], 0);
    };
    __syncthreads();  // The run before may still be reading.
    NO_UNROLL
    for (int step = first; step < first + STAGES - 1; ++step) fetch(step), commit();
    begin_step();
    NO_UNROLL
    for (int step = first; step < last; ++step) {
      UNROLL
      for (int turn = 0; turn < 4 * MMAS_M; ++turn) {
        const int chunk = turn / MMAS_M, band = turn % MMAS_M, next = turn + 1;
        if (next == 4 * MMAS_M) {
          commit(), reading = reading + 1 == STAGES ? 0 : reading + 1, begin_step();
        } else {
          read_a(x[next % 2], stages[reading], next / MMAS_M, next % MMAS_M);
          if (band == MMAS_M / 2 && chunk < 3)
            read_b(y[(chunk + 1) % 2], stages[reading], chunk + 1);
        }
        if (turn == 0) fetch(step + STAGES - 1);
        multiply<X, Y, PROMOTE>(acc + 4 * MMAS_N * band, x[turn % 2], y[chunk % 2]);
      }
    }
  }

  template <class X>
  INLINE void run_promoted(int first, int last) {
    run<X, X, true>(0, 0, first, last);
  }

  template <class Scheme>
  INLINE void store(const Scheme& scheme, const Output& out, int top, int left) const {
    constexpr int PAIR = 2 / PARTS;
    using Tile = StagedOutput<TILE_M, TILE_N / PARTS, THREADS>;
    const Tile tile(dynamic_shared<Tile::Storage>(), out, top, left / PARTS);
    if (STAGED_OUTPUT) __syncthreads();  // The staged output overwrites the pipeline stages.
    UNROLL
    for (int i = 0; i < ACCUMULATORS; i += 2) {
      const Accumulator pair[2] = {scheme.sum(*this, i), scheme.sum(*this, i + PAIR - 1)};
      if (STAGED_OUTPUT) tile.template put<PAIR>(row_of(i), col_of(i) / PARTS, pair);
      else out.store<PAIR>(top + row_of(i), (left + col_of(i)) / PARTS, pair);
    }
    if (STAGED_OUTPUT) __syncthreads(), tile.copy_out(threadIdx.x);
  }

 private:
  INLINE void read_a(uint32 (&x)[4], const Stage& stage, int chunk, int band) const {
    ldmatrix_x4(
        x, stage.a + swizzled(row + lane % 16, 2 * chunk + lane / 16) + band * 16 * STEP_BYTES);
  }

  INLINE void read_b(uint32 (&y)[MMAS_N / 2][4], const Stage& stage, int chunk) const {
    const uint8* first =
        stage.b + swizzled(col + lane / 16 * 8 + lane % 8, 2 * chunk + lane / 8 % 2);
    UNROLL
    for (int j = 0; j < MMAS_N / 2; ++j) ldmatrix_x4(y[j], first + j * 16 * STEP_BYTES);
  }

  template <class X, class Y, bool PROMOTE>
  static INLINE void multiply(uint32* sums, const uint32 (&x)[4],
                              const uint32 (&y)[MMAS_N / 2][4]) {
    UNROLL
    for (int j = 0; j < MMAS_N; ++j, sums += 4) {
      uint32 partial[4] = {};
      mma_words<X, Y>(PROMOTE ? partial : sums, x, y[j / 2][j % 2 * 2], y[j / 2][j % 2 * 2 + 1]);
      UNROLL
      for (int e = 0; PROMOTE && e < 4; ++e)
        sums[e] = __float_as_uint(__uint_as_float(sums[e]) + __uint_as_float(partial[e]));
    }
  }

  // 16 lines by 8, over 32 bytes of K.
  template <class X, class Y>
  static INLINE void mma_words(uint32* acc, const uint32 (&x)[4], uint32 y0, uint32 y1) {
    if constexpr (is_same<X, Bit>) mma_bits(acc, x, y0, y1);
    else if constexpr (is_integer<X>) mma_int8<is_signed<X>, is_signed<Y>, TURING>(acc, x, y0, y1);
    else {
      float sums[4];
      memcpy(sums, acc, sizeof sums);
      if constexpr (is_same<X, float32>) mma_tf32(sums, x, {y0, y1});
      else mma_half<is_same<X, bfloat16>, TURING>(sums, x, {y0, y1});
      memcpy(acc, sums, sizeof sums);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    mma(const __grid_constant__ Call call, const __grid_constant__ Problem p,
        const __grid_constant__ Packing packing) {
  griddepcontrol_wait();
  Scheme scheme(call, p, packing, MainLoop::ACCUMULATORS, THREADS);
  if (!scheme.usable) return;
  TileScheduler<TILE_M, TILE_N, STEP, PARTS> tiles{call, p};
  WorkTile work;
  for (uint32 number = blockIdx.x; tiles.find(number, work); number += gridDim.x) {
    if (scheme.refuses(work.matrix, work.row, work.col)) continue;
    MainLoop loop{
        {packing.a.matrix<A_IN_PLACE>(call.a, call, p, work.matrix), packing.a, work.row, p.m},
        {packing.b.matrix<B_IN_PLACE>(call.b, call, p, work.matrix), packing.b, work.col,
         p.n * PARTS},
        line_bytes(p.k)};
    scheme.multiply(loop, work);
    store_tile(scheme, loop, work, tiles.output(work));
  }
  if (scheme.finishes) tiles.finish(THREADS);
}
