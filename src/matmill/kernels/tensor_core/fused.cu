// Tensor cores fed straight from the operands: one launch, with nothing packed in memory.
//
// Where matrices are small or K is short, packing moves more bytes than the product does. So here a
// block loads its operands at any alignment, and cuts them into planes on their way to shared
// memory (loader.cuh). Blocks are persistent: each takes tile after tile, and fetches the next step
// of K, of this tile or the next, while it multiplies. Each warp has MMAS_M × MMAS_N of mma.sync's
// 16 × 8 accumulator fragments.
#include "../sectors.cuh"
#include "loader.cuh"
#include "scheduler.cuh"

constexpr int WARPS_N = TILE_N / (8 * MMAS_N);
static_assert(TILE_M / (16 * MMAS_M) * WARPS_N * 32 == THREADS);

struct Stage {
  SharedTile<TILE_M, A_ALONG_K> a;
  SharedTile<TILE_N, B_ALONG_K> b;
};

// Words is a parameter, here and below, so that what a type has no use for is not compiled.
template <class Words>
struct Warp {
  const int row = threadIdx.x / 32 / WARPS_N * 16 * MMAS_M,
            col = threadIdx.x / 32 % WARPS_N * 8 * MMAS_N;
  Accumulator acc[MMAS_M][MMAS_N][4] = {};

  // Calls each(row, col, pair) for the pairs of neighbours that this lane holds.
  template <class Fragments, class Each>
  INLINE void for_each_pair(Fragments& fragments, Each each) const {
    const int lane = threadIdx.x % 32;
    UNROLL
    for (int i = 0; i < 2 * MMAS_M; ++i) {
      UNROLL
      for (int j = 0; j < MMAS_N; ++j)
        each(row + 8 * i + lane / 4, col + 8 * j + lane % 4 * 2, fragments[i / 2][j] + i % 2 * 2);
    }
  }

  template <bool OUTLIERS>
  INLINE void multiply(Stage& stage, int depth) {
    constexpr int NEEDED = OUTLIERS ? PLANES : Words::USUAL_PLANES;
    UNROLL
    for (int word = 0; word < DEPTH; word += 8) {
      if (word > 0 && word * PER_WORD >= depth) break;
      Word x[PLANES][4], y[MMAS_N][PLANES][2];
      UNROLL
      for (int j = 0; j < MMAS_N; ++j) stage.b.read_fragments(y[j], col + 8 * j, word, NEEDED);
      UNROLL
      for (int i = 0; i < MMAS_M; ++i) {
        stage.a.read_fragments(x, row + 16 * i, word, NEEDED);
        UNROLL
        for (int j = 0; j < MMAS_N; ++j)
          if constexpr (OUTLIERS) Words::multiply_all_planes(acc[i][j], x, y[j]);
          else Words::multiply_usual(acc[i][j], x, y[j]);
      }
    }
  }

  // Multiplies a step with outliers on CUDA cores. Summing from zero keeps the chain of additions
  // as short as it is otherwise.
  INLINE void multiply_whole(Stage& stage) {
    Accumulator partial[MMAS_M][MMAS_N][4] = {};
    NO_UNROLL
    for (int k = 0; k < STEP; ++k)
      for_each_pair(partial, [&](int row, int col, Accumulator* pair) {
        UNROLL
        for (int i = 0; i < 2; ++i)
          Arithmetic::multiply_add(pair[i], stage.a.whole<Accumulator>(row, k),
                                   stage.b.whole<Accumulator>(col + i, k));
      });
    UNROLL
    for (int i = 0; i < MMAS_M * MMAS_N * 4; ++i) {
      Accumulator& sum = acc[i / 4 / MMAS_N][i / 4 % MMAS_N][i % 4];
      sum = sum + partial[i / 4 / MMAS_N][i / 4 % MMAS_N][i % 4];
    }
  }

  INLINE void store_by_sectors(const Output& out, const WorkTile& work) const {
    using Tile = StagedOutput<TILE_M, TILE_N>;
    const Tile tile(dynamic_shared<Tile::Storage>(), out, work.row, work.col);
    __syncthreads();  // The staged output overwrites the pipeline stages.
    for_each_pair(acc,
                  [&](int row, int col, const Accumulator* pair) { tile.put(row, col, pair); });
    __syncthreads();
    tile.copy_out();
    __syncthreads();
  }

  INLINE void store_pairs(const Output& out, const WorkTile& work) const {
    const int my_row = work.row + row + threadIdx.x % 32 / 4;
    const int my_col = work.col + col + threadIdx.x % 4 * 2;
    auto* to = out.first + my_row * out.row_stride + my_col * out.col_step();
    UNROLL
    for (int i = 0; i < 2 * MMAS_M; ++i, to += 8 * out.row_stride) {
      const int valid = 8 * i < int(out.m) - my_row ? int(out.n) - my_col : 0;
      UNROLL
      for (int j = 0; j < MMAS_N; ++j)
        if (8 * j < valid)  // Pairs are stored as one only where N is even.
          out.store_run<2>(to + 8 * j * out.col_step(), OUT_WIDTH > 1 ? 2 : valid - 8 * j,
                           acc[i / 2][j] + i % 2 * 2);
    }
  }
};

template <class Words>
INLINE void multiply_all_tiles(const Call& call, const Problem& p) {
  const TileScheduler<TILE_M, TILE_N, STEP> tiles{p};
  TileLoader<A, TILE_M, A_ALONG_K, A_WIDTH, A_ALIGNED> a(rows_of_a(call, p, 0));
  TileLoader<B, TILE_N, B_ALONG_K, B_WIDTH, B_ALIGNED> b(cols_of_b(call, p, 0));
  const auto begin = [&](const WorkTile& work) {
    a.seek(rows_of_a(call, p, work.matrix).first, work.row, p.m, work.first * STEP);
    b.seek(cols_of_b(call, p, work.matrix).first, work.col, p.n, work.first * STEP);
    return work;
  };
  const auto depth_of = [&](int step) { return smaller(int(p.k) - step * STEP, STEP); };
  const auto fetch = [&](int depth) {
    a.fetch(depth, call.a + p.a.end), b.fetch(depth, call.b + p.b.end);
  };

  WorkTile next = begin(tiles[blockIdx.x]);
  fetch(depth_of(next.first));
  for (int buffer = 0; uint32(next.number) < tiles.count;) {
    const WorkTile work = next;
    Warp<Words> warp;
    const bool is_inside = work.row + warp.row < int(p.m) && work.col + warp.col < int(p.n);
    NO_UNROLL
    for (int step = work.first; step < work.last; ++step, buffer ^= 1) {
      Stage& stage = (&dynamic_shared<Stage>())[buffer];
      const int depth = depth_of(step);
      typename Words::OutlierCheck check;
      a.store_shared<false>(stage.a, depth, check), b.store_shared<false>(stage.b, depth, check);
      bool has_outliers = false;
      if constexpr (Words::SURVEYED) has_outliers = __syncthreads_or(check.has_outlier());
      else __syncthreads();
      if constexpr (Words::OUTLIERS_STAY_WHOLE) {
        if (has_outliers) {
          a.store_shared<true>(stage.a, depth, check), b.store_shared<true>(stage.b, depth, check);
          __syncthreads();
        }
      }

      int next_depth = 0;
      if (step + 1 < work.last) a.advance(), b.advance(), next_depth = depth_of(step + 1);
      else if (uint32(next.number += gridDim.x) < tiles.count)
        next = begin(tiles[next.number]), next_depth = depth_of(next.first);
      fetch(next_depth);

      if (!is_inside) continue;
      if (!has_outliers) warp.template multiply<false>(stage, depth);
      else if constexpr (Words::OUTLIERS_STAY_WHOLE) warp.multiply_whole(stage);
      else if constexpr (Words::SURVEYED) warp.template multiply<true>(stage, depth);
    }
    const Output out = Output::of(call, p, work.matrix, work.split);
    if constexpr (STAGED_OUTPUT) warp.store_by_sectors(out, work);
    else warp.store_pairs(out, work);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    fused(const __grid_constant__ Call call, const __grid_constant__ Problem p) {
  griddepcontrol_wait();
  multiply_all_tiles<Words>(call, p);
}
