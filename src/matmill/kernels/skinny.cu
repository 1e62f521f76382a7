// Products that are one pass over memory: vectors, few rows, a short K, or a small result.
//
// Each thread loads its own register tiles straight from global memory, several at a time, and the
// block's threads are laid over M, N, K and the batch so that loads coalesce.
// Threads that share a result add up in a fixed tree, so every run gives the same bits.
#include "clusters.cuh"

// The bits of a thread's index that give its place along one axis.
struct Axis {
  int64 shift, bits;

  INLINE int lanes() const { return 1 << int(bits); }
  INLINE int lane() const { return threadIdx.x >> int(shift) & (lanes() - 1); }
};

// The blocks are numbered along N, then M, the batch, and the splits of K. With BATCH_FIRST, those
// that read the same part of a shared operand run together instead, and find it in the cache.
struct Layout {
  Axis m, n, k, batch;
  int64 blocks_n, blocks_m, groups;
};

// One thread's view of one operand.
template <class T, int LINES, bool ALONG_K, int WIDTH, bool UNALIGNED>
struct TileLoader {
  using Tile = InterleavedTile<T, LINES, DEPTH, ALONG_K, WIDTH, UNALIGNED>;
  static constexpr int RUN = Tile::RUN;
  Lines<T> source;
  int stride, lines;  // From one run to the next, and from its first line to the operand's end.

  INLINE TileLoader(Lines<T> all, int64 first, int64 end, const Axis& axis)
      : source(all.from(first, 0)),
        stride(RUN * axis.lanes()),
        lines(valid_count(first, end, LINES * stride)) {}

  // Whether the operand ends inside a run that must stop there. An UNALIGNED one may go on: until
  // the end of K, another line follows it, and what it reads past its end reaches no stored sum.
  INLINE bool is_ragged() const {
    return !UNALIGNED && lines % RUN && (lines & (stride - 1)) < RUN;
  }

  INLINE void read_if(bool inside, Tile& tile, int64 k) const {
    UNROLL
    for (int i = 0; i < Tile::COUNT; ++i)
      tile.runs[i].read_if(inside && i * stride < lines, source.from(i * stride, k));
  }

  INLINE Tile read_partial(int64 k, int depth) const {
    Tile tile;
    UNROLL
    for (int i = 0; i < Tile::COUNT; ++i)
      tile.runs[i].read(source.from(i * stride, k), valid_count(i * stride, lines, RUN), depth);
    return tile;
  }
};

using Rows = TileLoader<A, THREAD_M, A_ALONG_K, A_WIDTH, A_UNALIGNED>;
using Cols = TileLoader<B, THREAD_N, B_ALONG_K, B_WIDTH, B_UNALIGNED>;
constexpr int ACCUMULATORS = THREAD_M * THREAD_N;

// Leaves the total over all K lanes in the first of them: within warps, then between them.
INLINE void reduce_over_k(Accumulator (&acc)[THREAD_M][THREAD_N], const Axis& k) {
  const int first = 1 << int(k.shift), end = first * k.lanes();
  for (int mask = first; mask < smaller(end, 32); mask *= 2) {
    UNROLL
    for (int i = 0; i < ACCUMULATORS; ++i) {
      Accumulator& sum = acc[i / THREAD_N][i % THREAD_N];
      sum = Arithmetic::add(sum, shuffle_xor(sum, mask));
    }
  }
  const int stride = larger(first, 32);
  if (stride >= end) return;
  constexpr int AT_ONCE = smaller<int>(ACCUMULATORS, 64 / sizeof(Accumulator));
  __shared__ Accumulator partials[AT_ONCE][THREADS];
  UNROLL
  for (int done = 0; done < ACCUMULATORS; done += AT_ONCE) {
    __syncthreads();
    UNROLL
    for (int i = done; i < done + AT_ONCE; ++i)
      partials[i - done][threadIdx.x] = acc[i / THREAD_N][i % THREAD_N];
    __syncthreads();
    for (int other = stride; other < end && k.lane() == 0; other += stride) {
      UNROLL
      for (int i = done; i < done + AT_ONCE; ++i) {
        Accumulator& sum = acc[i / THREAD_N][i % THREAD_N];
        sum = Arithmetic::add(sum, partials[i - done][threadIdx.x + other]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    skinny(const __grid_constant__ Call call, const __grid_constant__ Problem p,
           const __grid_constant__ Layout layout) {
  griddepcontrol_wait();
  const uint32 cluster = cluster_size(p);
  uint32 split = blockIdx.x / cluster, group;
  if constexpr (BATCH_FIRST) group = take(split, uint32(layout.groups));
  const int64 col = int64(take(split, uint32(layout.blocks_n))) * THREAD_N * layout.n.lanes() +
                    layout.n.lane() * Cols::RUN;
  const int64 row = int64(take(split, uint32(layout.blocks_m))) * THREAD_M * layout.m.lanes() +
                    layout.m.lane() * Rows::RUN;
  if constexpr (!BATCH_FIRST) group = take(split, uint32(layout.groups));
  split += blockIdx.x % cluster;
  const int64 matrix = int64(group) * layout.batch.lanes() + layout.batch.lane();
  const Rows a(rows_of_a(call, p, matrix), row, p.m, layout.m);
  const Cols b(cols_of_b(call, p, matrix), col, p.n, layout.n);

  const int k_step = DEPTH * layout.k.lanes();
  const int64 start = split * p.split_k + DEPTH * layout.k.lane();
  const int64 end = matrix < p.count ? smaller(p.k, (split + 1) * p.split_k) : 0;
  // Whole register tiles, IN_FLIGHT at a time; then what is ragged or near an operand's end.
  constexpr int MARGIN = larger(A_UNALIGNED * 3 / sizeof(A), B_UNALIGNED * 3 / sizeof(B));
  const int64 safe_end = MARGIN ? smaller(end, p.k - MARGIN) : end;
  const int64 whole = a.is_ragged() || b.is_ragged() ? 0 : safe_end / DEPTH * DEPTH;
  Accumulator acc[THREAD_M][THREAD_N] = {};
  NO_UNROLL
  for (int64 k = start; k < whole; k += IN_FLIGHT * k_step) {
    const int left = valid_count(k, whole, IN_FLIGHT * k_step);
    Rows::Tile x[IN_FLIGHT];
    Cols::Tile y[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i)
      a.read_if(i * k_step < left, x[i], k + i * k_step),
          b.read_if(i * k_step < left, y[i], k + i * k_step);
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) multiply_register_tiles<DEPTH>(acc, x[i], y[i]);
  }
  NO_UNROLL
  for (int64 k = start < whole ? whole + ((start - whole) & (k_step - 1)) : start; k < end;
       k += k_step) {
    const int depth = valid_count(k, end, DEPTH);
    multiply_register_tiles<DEPTH>(acc, a.read_partial(k, depth), b.read_partial(k, depth));
  }

  reduce_over_k(acc, layout.k);
  const bool has_sums = layout.k.lane() == 0 && matrix < p.count;
  if (!HAS_CLUSTERS && !has_sums) return;
  const Output out = Output::of(call, p, matrix, split);
  const auto store_run = [&](int run, const Accumulator* values) {
    const int i = run * Cols::RUN / THREAD_N, j = run * Cols::RUN % THREAD_N;
    out.store<Cols::RUN>(row + Rows::Tile::position(i, 0, layout.m.lanes()),
                         col + Cols::Tile::position(j, 0, layout.n.lanes()), values);
  };
  if constexpr (HAS_CLUSTERS) return add_over_cluster<Cols::RUN>(acc, cluster, has_sums, store_run);
  UNROLL
  for (int i = 0; i < ACCUMULATORS; i += Cols::RUN)
    store_run(i / Cols::RUN, &acc[i / THREAD_N][i % THREAD_N]);
}
