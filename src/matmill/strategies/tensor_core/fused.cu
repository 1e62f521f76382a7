// Tensor cores fed straight from the operands: one launch, with nothing packed in memory.
//
// Where matrices are small or K is short, packing moves more bytes than the product does. So here a
// block loads its slices at any alignment, and cuts them into planes on their way to shared memory
// (feeder.cuh). It takes tile after tile, and fetches the next slice, of this tile or the next,
// while it multiplies. Each warp has DOWN × ACROSS of mma.sync's 16 × 8 sums.
#include "../cuda/sectors.cuh"
#include "feeder.cuh"
#include "work.cuh"

constexpr int WARPS_N = TILE_N / (8 * ACROSS);
static_assert(TILE_M / (16 * DOWN) * WARPS_N * 32 == THREADS);

struct Stage {
  Slice<TILE_M, A_ALONG_K> a;
  Slice<TILE_N, B_ALONG_K> b;
};

// Words is a parameter, here and below, so that what a type has no use for is not compiled.
template <class Words>
struct Warp {
  const int row = threadIdx.x / 32 / WARPS_N * 16 * DOWN,
            col = threadIdx.x / 32 % WARPS_N * 8 * ACROSS;
  Sum sums[DOWN][ACROSS][4] = {};

  // Calls each(row, col, sums) for the pairs of neighbours that this lane holds.
  template <class Sums, class Each>
  INLINE void for_each_pair(Sums& held, Each each) const {
    const int lane = threadIdx.x % 32;
    UNROLL
    for (int i = 0; i < 2 * DOWN; ++i) {
      UNROLL
      for (int j = 0; j < ACROSS; ++j)
        each(row + 8 * i + lane / 4, col + 8 * j + lane % 4 * 2, held[i / 2][j] + i % 2 * 2);
    }
  }

  template <bool OUTLIERS>
  INLINE void multiply(Stage& stage, int depth) {
    constexpr int NEEDED = OUTLIERS ? PLANES : Words::USUAL_PLANES;
    UNROLL
    for (int word = 0; word < DEPTH; word += 8) {
      if (word > 0 && word * PER_WORD >= depth) break;
      Word x[PLANES][4], y[ACROSS][PLANES][2];
      UNROLL
      for (int j = 0; j < ACROSS; ++j) stage.b.read_fragments(y[j], col + 8 * j, word, NEEDED);
      UNROLL
      for (int i = 0; i < DOWN; ++i) {
        stage.a.read_fragments(x, row + 16 * i, word, NEEDED);
        UNROLL
        for (int j = 0; j < ACROSS; ++j)
          if constexpr (OUTLIERS) Words::multiply_any(sums[i][j], x, y[j]);
          else Words::multiply_usual(sums[i][j], x, y[j]);
      }
    }
  }

  // On ordinary cores. Summing from zero keeps the chain of additions as short as it is otherwise.
  INLINE void multiply_whole(Stage& stage) {
    Sum fresh[DOWN][ACROSS][4] = {};
    NO_UNROLL
    for (int k = 0; k < STEP; ++k)
      for_each_pair(fresh, [&](int row, int col, Sum* pair) {
        UNROLL
        for (int i = 0; i < 2; ++i)
          Arithmetic::multiply_add(pair[i], stage.a.whole<Sum>(row, k),
                                   stage.b.whole<Sum>(col + i, k));
      });
    UNROLL
    for (int i = 0; i < DOWN * ACROSS * 4; ++i) {
      Sum& sum = sums[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
      sum = sum + fresh[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
    }
  }

  INLINE void store_by_sectors(const Output& out, const Work& work) const {
    using Tile = Outgoing<TILE_M, TILE_N>;
    const Tile tile(dynamic_shared<Tile::Room>(), out, work.row, work.col);
    __syncthreads();  // It takes the place of the stages.
    for_each_pair(sums, [&](int row, int col, const Sum* pair) { tile.put(row, col, pair); });
    __syncthreads();
    tile.send();
    __syncthreads();
  }

  INLINE void store_pairs(const Output& out, const Work& work) const {
    const int my_row = work.row + row + threadIdx.x % 32 / 4;
    const int my_col = work.col + col + threadIdx.x % 4 * 2;
    auto* to = out.first + my_row * out.row_stride + my_col * out.step();
    UNROLL
    for (int i = 0; i < 2 * DOWN; ++i, to += 8 * out.row_stride) {
      const int valid = 8 * i < int(out.m) - my_row ? int(out.n) - my_col : 0;
      UNROLL
      for (int j = 0; j < ACROSS; ++j)
        if (8 * j < valid)  // Pairs are stored as one only where N is even.
          out.store_run<2>(to + 8 * j * out.step(), OUT_WIDTH > 1 ? 2 : valid - 8 * j,
                           sums[i / 2][j] + i % 2 * 2);
    }
  }
};

template <class Words>
INLINE void multiply_tiles(const Call& call, const Problem& p) {
  const Tiles<TILE_M, TILE_N, STEP> tiles{p};
  Feeder<A, TILE_M, A_ALONG_K, A_WIDTH, A_ALIGNED> a(rows_of_a(call, p, 0));
  Feeder<B, TILE_N, B_ALONG_K, B_WIDTH, B_ALIGNED> b(cols_of_b(call, p, 0));
  const auto begin = [&](const Work& work) {
    a.aim(rows_of_a(call, p, work.matrix).first, work.row, p.m, work.first * STEP);
    b.aim(cols_of_b(call, p, work.matrix).first, work.col, p.n, work.first * STEP);
    return work;
  };
  const auto depth_of = [&](int step) { return smaller(int(p.k) - step * STEP, STEP); };
  const auto fetch = [&](int depth) {
    a.fetch(depth, call.a + p.a.end), b.fetch(depth, call.b + p.b.end);
  };

  Work next = begin(tiles[blockIdx.x]);
  fetch(depth_of(next.first));
  for (int turn = 0; uint32(next.number) < tiles.count;) {
    const Work work = next;
    Warp<Words> warp;
    const bool is_inside = work.row + warp.row < int(p.m) && work.col + warp.col < int(p.n);
    NO_UNROLL
    for (int step = work.first; step < work.last; ++step, turn ^= 1) {
      Stage& stage = (&dynamic_shared<Stage>())[turn];
      const int depth = depth_of(step);
      typename Words::OutlierCheck survey;
      a.stash<false>(stage.a, depth, survey), b.stash<false>(stage.b, depth, survey);
      bool has_outliers = false;
      if constexpr (Words::SURVEYED) has_outliers = __syncthreads_or(survey.has_outlier());
      else __syncthreads();
      if constexpr (Words::OUTLIERS_STAY_WHOLE) {
        if (has_outliers) {
          a.stash<true>(stage.a, depth, survey), b.stash<true>(stage.b, depth, survey);
          __syncthreads();
        }
      }

      int coming = 0;
      if (step + 1 < work.last) a.advance(), b.advance(), coming = depth_of(step + 1);
      else if (uint32(next.number += gridDim.x) < tiles.count)
        next = begin(tiles[next.number]), coming = depth_of(next.first);
      fetch(coming);

      if (!is_inside) continue;
      if (!has_outliers) warp.template multiply<false>(stage, depth);
      else if constexpr (Words::OUTLIERS_STAY_WHOLE) warp.multiply_whole(stage);
      else if constexpr (Words::SURVEYED) warp.template multiply<true>(stage, depth);
    }
    const Output out = Output::of(call, p, work.matrix, work.split);
    if constexpr (BY_SECTORS) warp.store_by_sectors(out, work);
    else warp.store_pairs(out, work);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    fused(const __grid_constant__ Call call, const __grid_constant__ Problem p) {
  await_earlier_kernels();
  multiply_tiles<Words>(call, p);
}
