// Tensor cores fed straight from the operands: one launch, with nothing packed in memory.
//
// Where matrices are small or K is short, packing moves more bytes than the product does. So here a
// block loads its operands at any alignment, and cuts them into planes on their way to shared
// memory (loader.cuh). Blocks are persistent: each takes tile after tile, and fetches the next step
// of K, of this tile or the next, while it multiplies. Each warp has MMAS_M × MMAS_N of mma.sync's
// 16 × 8 accumulator fragments.
#include "../clusters.cuh"
#include "../scheduler.cuh"
#include "../sectors.cuh"
#include "loader.cuh"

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
          Arithmetic::multiply_add(
              pair[i], conjugate_if<A_CONJUGATED>(stage.a.whole<Accumulator>(row, k)),
              conjugate_if<B_CONJUGATED>(stage.b.whole<Accumulator>(col + i, k)));
      });
    UNROLL
    for (int i = 0; i < MMAS_M * MMAS_N * 4; ++i) {
      Accumulator& sum = acc[i / 4 / MMAS_N][i / 4 % MMAS_N][i % 4];
      sum = sum + partial[i / 4 / MMAS_N][i / 4 % MMAS_N][i % 4];
    }
  }

  INLINE void store_by_sectors(const Output& out, const WorkTile& work) const {
    using Tile = StagedOutput<TILE_M, TILE_N, THREADS>;
    const Tile tile(dynamic_shared<Tile::Storage>(), out, work.row, work.col);
    __syncthreads();  // The staged output overwrites the pipeline stages.
    for_each_pair(acc, [&](int row, int col, const Accumulator* pair) {
      tile.template put<2>(row, col, pair);
    });
    __syncthreads();
    tile.copy_out(threadIdx.x);
    __syncthreads();
  }

  INLINE void store_with_cluster(const Output& out, const WorkTile& work, int blocks) const {
    __syncthreads();  // The sums overwrite the pipeline stages.
    add_over_cluster<4>(acc, blocks, true, [&](int fragment, const Accumulator* totals) {
      const int my_row = work.row + row + fragment / MMAS_N * 16 + threadIdx.x % 32 / 4;
      const int my_col = work.col + col + fragment % MMAS_N * 8 + threadIdx.x % 4 * 2;
      out.store<2>(my_row, my_col, totals), out.store<2>(my_row + 8, my_col, totals + 2);
    });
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
INLINE void multiply_all_tiles(const Call& call, const Products& p) {
  Scheduler<TILE_M, TILE_N, STEP> tiles{call, p};
  TileLoader<A, TILE_M, A_ALONG_K, A_WIDTH, A_ALIGNED> a;
  TileLoader<B, TILE_N, B_ALONG_K, B_WIDTH, B_ALIGNED> b;
  WorkTile next;
  const auto begin = [&](uint32 number) {
    if (!tiles.find(number, next)) return false;
    a.seek(tiles.a(next), next.row, tiles.m(next), next.first * STEP);
    b.seek(tiles.b(next), next.col, tiles.n(next), next.first * STEP);
    return true;
  };
  const auto depth_of = [&](int step) { return smaller(tiles.k(next) - step * STEP, STEP); };
  const auto fetch = [&](int depth) {
    a.fetch(depth, tiles.end_of_a(next)), b.fetch(depth, tiles.end_of_b(next));
  };

  const uint32 cluster = cluster_size(p);
  bool has_next = begin(first_tile_number(cluster));
  if (has_next) fetch(depth_of(next.first));
  for (int buffer = 0; has_next;) {
    const WorkTile work = next;
    Warp<Words> warp;
    const bool is_inside =
        work.row + warp.row < tiles.m(work) && work.col + warp.col < tiles.n(work);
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
      else if ((has_next = begin(next.number + gridDim.x))) next_depth = depth_of(next.first);
      fetch(next_depth);

      if (!is_inside) continue;
      if (!has_outliers) warp.template multiply<false>(stage, depth);
      else if constexpr (Words::OUTLIERS_STAY_WHOLE) warp.multiply_whole(stage);
      else if constexpr (Words::SURVEYED) warp.template multiply<true>(stage, depth);
    }
    const Output out = tiles.output(work);
    if constexpr (HAS_CLUSTERS)
      if (cluster > 1) return warp.store_with_cluster(out, work, cluster);
    if constexpr (STAGED_OUTPUT) warp.store_by_sectors(out, work);
    else warp.store_pairs(out, work);
  }
  tiles.finish(THREADS);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    fused(const __grid_constant__ Call call, const __grid_constant__ Products p) {
  griddepcontrol_wait();
  multiply_all_tiles<Words>(call, p);
}
