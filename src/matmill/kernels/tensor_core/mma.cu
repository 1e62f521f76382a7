// The tensor-core main loop for every card from sm_80: cp.async, ldmatrix and mma.sync.
//
// Four warps share a square tile, a quarter each. In a three-stage pipeline, they multiply one step
// of K while the copies for the next two are in flight.
#include "../epilogue.cuh"
#include "scheme.cuh"

constexpr int STAGES = 3, WARP_TILE = TILE / 2;
static_assert(THREADS == 128);

struct Stage {
  uint8 a[TILE * STEP_BYTES], b[TILE * STEP_BYTES];
};

// The lines of one operand that one tile needs.
struct TileLoader {
  const uint8* first;
  int64 pitch, plane_stride;
  int lines;

  INLINE TileLoader(const uint8* matrix, const Planes& planes, int line, int64 all_lines)
      : first(matrix + line * planes.pitch),
        pitch(planes.pitch),
        plane_stride(planes.plane_stride),
        lines(valid_count(line, all_lines, TILE)) {}

  // Starts copying a step. Past K it is zeros; past the last line it reaches no stored sum.
  INLINE void fetch(uint8* to, int plane, int step, int64 line_bytes) const {
    const int chunk = threadIdx.x % 8, my_line = threadIdx.x / 8;
    const int64 byte = int64(step) * STEP_BYTES + chunk * 16;
    const int valid = valid_count(byte, line_bytes, 16);
    const uint8* from = first + plane * plane_stride + my_line * pitch + byte;
    to += swizzled(my_line, chunk);
    if (valid == 16) {
      UNROLL
      for (int i = 0; i < TILE; i += THREADS / 8)
        if (my_line + i < lines) cp_async<16>(to + i * STEP_BYTES, from + i * pitch);
    } else {
      NO_UNROLL
      for (int i = 0; my_line + i < lines; i += THREADS / 8)
        cp_async<16>(to + i * STEP_BYTES, from + i * pitch, valid);
    }
  }
};

struct MainLoop {
  static constexpr int MMAS_M = WARP_TILE / 16, MMAS_N = WARP_TILE / 8,
                       ACCUMULATORS = 4 * MMAS_M * MMAS_N;
  TileLoader a, b;
  int64 line_bytes;
  const int lane = threadIdx.x % 32;
  const int row = threadIdx.x / 64 * WARP_TILE, col = threadIdx.x / 32 % 2 * WARP_TILE;
  uint32 acc[ACCUMULATORS] = {};

  template <class X, class Y>
  INLINE void run(int a_plane, int b_plane, int first, int last) {
    Stage* stages = &dynamic_shared<Stage>();
    const auto fetch = [&](int step) {
      if (step < last) {
        Stage& stage = stages[step % STAGES];
        a.fetch(stage.a, a_plane, step, line_bytes), b.fetch(stage.b, b_plane, step, line_bytes);
      }
      cp_async_commit();
    };
    __syncthreads();  // The run before may still be reading.
    NO_UNROLL
    for (int step = first - (STAGES - 1); step < last; ++step) {
      if (step >= first) cp_async_wait<STAGES - 2>(), __syncthreads();
      fetch(step + STAGES - 1);
      if (step >= first) multiply<X, Y>(stages[step % STAGES]);
    }
  }

  template <class X, class Y>
  INLINE void multiply(const Stage& stage) {
    UNROLL
    for (int chunk = 0; chunk < 8; chunk += 2) {
      uint32 x[MMAS_M][4], y[MMAS_N / 2][4];
      UNROLL
      for (int i = 0; i < MMAS_M; ++i)
        ldmatrix_x4(x[i],
                    stage.a + swizzled(row + lane % 16, chunk + lane / 16) + i * 16 * STEP_BYTES);
      UNROLL
      for (int j = 0; j < MMAS_N / 2; ++j)
        ldmatrix_x4(y[j], stage.b + swizzled(col + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2) +
                              j * 16 * STEP_BYTES);
      UNROLL
      for (int i = 0; i < MMAS_M; ++i) {
        UNROLL
        for (int j = 0; j < MMAS_N; ++j)
          mma_int8<is_signed<X>, is_signed<Y>>(&acc[4 * (i * MMAS_N + j)], x[i],
                                               y[j / 2][j % 2 * 2], y[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    mma(const __grid_constant__ Call call, const __grid_constant__ Problem p,
        const __grid_constant__ Packing packing) {
  griddepcontrol_wait();
  Scheme scheme(call, p, packing, MainLoop::ACCUMULATORS, THREADS);
  if (!scheme.usable) return;
  TileScheduler<TILE, TILE, STEP> tiles{call, p};
  WorkTile work;
  for (uint32 number = blockIdx.x; tiles.find(number, work); number += gridDim.x) {
    MainLoop loop{
        {packing.a.matrix<A_IN_PLACE>(call.a, call, p, work.matrix), packing.a, work.row, p.m},
        {packing.b.matrix<B_IN_PLACE>(call.b, call, p, work.matrix), packing.b, work.col, p.n},
        p.k * int(sizeof(Packed))};
    scheme.multiply(loop, work);
    if (!scheme.finishes) continue;

    const Output out = tiles.output(work);
    UNROLL
    for (int i = 0; i < MainLoop::ACCUMULATORS; i += 2) {
      const Accumulator pair[2] = {scheme.sum(loop, i), scheme.sum(loop, i + 1)};
      const int row = loop.row + i / 4 / MainLoop::MMAS_N * 16 + i % 4 * 4 + loop.lane / 4;
      const int col = loop.col + i / 4 % MainLoop::MMAS_N * 8 + loop.lane % 4 * 2;
      out.store<2>(work.row + row, work.col + col, pair);
    }
  }
  if (scheme.finishes) tiles.finish(THREADS);
}
