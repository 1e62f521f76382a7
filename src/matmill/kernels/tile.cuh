// One block multiplies one tile, of any type and strides, on CUDA cores.
//
// Both operands pass through double-buffered shared memory, TILE_K deep and already cast to their
// Factor type. Each thread keeps a THREAD_M × THREAD_N register tile of accumulators, so a value
// read from shared memory is used many times. The next step of K is loaded during this one.
#include "clusters.cuh"
#include "scheduler.cuh"

// A register tile is made of runs of neighbours, one shared-memory load each.
constexpr int RUN =
    smaller(ceil_div(16, sizeof(Accumulator)), (THREAD_M | THREAD_N) & -(THREAD_M | THREAD_N));
constexpr int THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;
static_assert(THREADS_M * THREADS_N == THREADS);

// One long chain of float additions drifts, so the accumulators are added to totals, and start
// again from zero, after each CHAIN products.
constexpr bool LONG_SUMS = CHAIN > 0;

// Lines (rows of A, or columns of B) by depth. The padding spreads stores over the banks.
template <class T, int LINES>
struct alignas(16) SharedTile {
  Factor<T> at[TILE_K][LINES + 16 / sizeof(Factor<T>)];
};

// Moves one operand a step at a time: `fetch` from global memory to registers, then `store_shared`.
// Neighbouring threads take neighbours in memory, WIDTH each, which lie ALONG_K or across it.
template <class T, int LINES, bool ALONG_K, int WIDTH>
struct TileLoader {
  static constexpr int INNER = ALONG_K ? TILE_K : LINES, OUTER = ALONG_K ? LINES : TILE_K;
  // A row with more vectors than there are threads takes several passes.
  static constexpr int PASSES = ceil_div(INNER / WIDTH, THREADS), PASS = INNER / PASSES;
  static constexpr int ROW_THREADS = PASS / WIDTH, ROW_STEP = THREADS / ROW_THREADS;
  static constexpr int LOADS = ceil_div(OUTER, ROW_STEP) * PASSES;
  static_assert(ROW_THREADS * WIDTH * PASSES == INNER);

  const int inner = threadIdx.x % ROW_THREADS * WIDTH, outer = threadIdx.x / ROW_THREADS;
  const T* next;
  int64 load_stride, pass_stride, step_stride;
  int lines;
  Vector<T, WIDTH> fetched[LOADS];

  INLINE TileLoader(Lines<T> source, int lines) : lines(lines) {
    next = (ALONG_K ? source.from(outer, inner) : source.from(inner, outer)).first;
    load_stride = ROW_STEP * (ALONG_K ? source.line_stride : source.k_stride);
    pass_stride = PASS * (ALONG_K ? source.k_stride : source.line_stride);
    step_stride = TILE_K * source.k_stride;
  }

  // Where load i lies: along a row, and among the rows.
  INLINE int near(int i) const { return inner + i % PASSES * PASS; }
  INLINE int far(int i) const { return outer + i / PASSES * ROW_STEP; }

  // The threads need not divide the tile evenly.
  INLINE bool has(int i) const {
    return (THREADS % ROW_THREADS == 0 || outer < ROW_STEP) &&
           ((i / PASSES + 1) * ROW_STEP <= OUTER || far(i) < OUTER);
  }

  INLINE void fetch(int depth) {
    const int inner_end = ALONG_K ? depth : lines, outer_end = ALONG_K ? lines : depth;
    const auto from = [&](int i) {
      return next + i / PASSES * load_stride + i % PASSES * pass_stride;
    };
    if (depth == TILE_K && lines == LINES) {
      UNROLL
      for (int i = 0; i < LOADS; ++i)
        if (has(i)) fetched[i] = load<WIDTH>(from(i));
    } else {
      UNROLL
      for (int i = 0; i < LOADS; ++i)
        fetched[i] = load_partial<WIDTH>(from(i), far(i) < outer_end ? inner_end - near(i) : 0);
    }
    next += step_stride;
  }

  template <bool CONJUGATED>
  INLINE void store_shared(SharedTile<T, LINES>& tile) const {
    UNROLL
    for (int i = 0; i < LOADS; ++i) {
      UNROLL
      for (int j = 0; j < WIDTH; ++j)
        if (has(i))
          (ALONG_K ? tile.at[near(i) + j][far(i)] : tile.at[far(i)][near(i) + j]) =
              to_factor<CONJUGATED>(fetched[i][j]);
    }
  }
};

template <class T, int LINES, bool ALONG_K>
struct NestedLoader : TileLoader<T, LINES, ALONG_K, 1> {
  NestedLines<T, larger(NEST_RANK, 1)> source;

  INLINE NestedLoader(decltype(source) source, int lines)
      : TileLoader<T, LINES, ALONG_K, 1>({}, lines), source(source) {}

  INLINE void fetch(int depth) {
    UNROLL
    for (int i = 0; i < this->LOADS; ++i) {
      const int near = this->near(i), far = this->far(i);
      const int line = ALONG_K ? far : near, k = ALONG_K ? near : far;
      this->fetched[i] = source.load_if(line < this->lines && k < depth, line, k);
    }
    source = source.from(0, TILE_K);
  }
};

template <class T, int LINES, bool ALONG_K, int WIDTH, bool NESTED>
using Loader =
    conditional_t<NESTED, NestedLoader<T, LINES, ALONG_K>, TileLoader<T, LINES, ALONG_K, WIDTH>>;

template <int COUNT, int STRIDE, class T>
INLINE void read_runs(T (&values)[COUNT], const T* first) {
  UNROLL
  for (int i = 0; i < COUNT; i += RUN) {
    const auto run = load<RUN>(first + i * STRIDE);
    UNROLL
    for (int j = 0; j < RUN; ++j) values[i + j] = run[j];
  }
}

// Computes the tile at (row, col) of `out`, summed over `depth` from where `a` and `b` begin, and
// over the blocks of the cluster.
template <class Rows, class Cols>
INLINE void multiply_tile(Rows a, Cols b, int64 depth, Output out, int64 row, int64 col,
                          int cluster = 1) {
  __shared__ SharedTile<A, TILE_M> a_shared[2];
  __shared__ SharedTile<B, TILE_N> b_shared[2];
  Loader<A, TILE_M, A_ALONG_K, A_WIDTH, A_NESTED> a_loader(a.from(row, 0),
                                                           valid_count(row, out.m, TILE_M));
  Loader<B, TILE_N, B_ALONG_K, B_WIDTH, B_NESTED> b_loader(b.from(col, 0),
                                                           valid_count(col, out.n, TILE_N));
  if constexpr (SPLIT_K) {  // Fold the position in now, to free registers for the main loop.
    out.first += row * out.row_stride + col;
    out.m = a_loader.lines, out.n = b_loader.lines, row = col = 0;
  }
  const int my_row = threadIdx.x / THREADS_N * RUN, my_col = threadIdx.x % THREADS_N * RUN;
  Accumulator acc[THREAD_M][THREAD_N] = {}, totals[THREAD_M][THREAD_N] = {};

  a_loader.fetch(valid_count(0, depth, TILE_K)), b_loader.fetch(valid_count(0, depth, TILE_K));
  int buffer = 0;
  for (int64 done = TILE_K; done < depth + TILE_K; done += TILE_K, buffer ^= 1) {
    a_loader.store_shared<A_CONJUGATED>(a_shared[buffer]);
    b_loader.store_shared<B_CONJUGATED>(b_shared[buffer]);
    __syncthreads();
    if (const int next_depth = valid_count(done, depth, TILE_K))
      a_loader.fetch(next_depth), b_loader.fetch(next_depth);
    UNROLL
    for (int k = 0; k < TILE_K; ++k) {
      Factor<A> x[THREAD_M];
      Factor<B> y[THREAD_N];
      read_runs<THREAD_M, THREADS_M>(x, &a_shared[buffer].at[k][my_row]);
      read_runs<THREAD_N, THREADS_N>(y, &b_shared[buffer].at[k][my_col]);
      UNROLL
      for (int i = 0; i < THREAD_M * THREAD_N; ++i)
        Arithmetic::multiply_add(acc[i / THREAD_N][i % THREAD_N], x[i / THREAD_N], y[i % THREAD_N]);
    }
    if (LONG_SUMS && (done % larger(CHAIN, 1) == 0 || done >= depth)) {
      UNROLL
      for (int i = 0; i < THREAD_M * THREAD_N; ++i) {
        Accumulator &sum = acc[i / THREAD_N][i % THREAD_N],
                    &total = totals[i / THREAD_N][i % THREAD_N];
        total = total + sum, sum = {};
      }
    }
  }
  auto& sums = LONG_SUMS ? totals : acc;
  const auto store_run = [&](int run, const Accumulator* values) {
    const int i = run * RUN / THREAD_N, j = run * RUN % THREAD_N;
    out.store<RUN>(row + my_row + i / RUN * RUN * THREADS_M + i % RUN, col + my_col + j * THREADS_N,
                   values);
  };
  if constexpr (HAS_CLUSTERS)
    if (cluster > 1) return add_over_cluster<RUN>(sums, cluster, true, store_run);
  UNROLL
  for (int i = 0; i < THREAD_M * THREAD_N; i += RUN)
    store_run(i / RUN, &sums[i / THREAD_N][i % THREAD_N]);
  __syncthreads();  // The block's next tile reuses the shared memory.
}

// The grid's blocks share out the tiles of every matrix, and of every split of K.
template <class Products>
INLINE void multiply_all_tiles(const Call& call, const Products& p) {
  // The schedulers count in 32 bits, and this takes any size.
  if constexpr (SCHEDULE == RECTANGLE && !ONLY_REFUSED) {
    const int64 down = ceil_div(p.m, TILE_M), across = ceil_div(p.n, TILE_N);
    const uint32 cluster = cluster_size(p);
    const int64 tiles = down * across * p.count * (HAS_CLUSTERS ? 1 : p.splits);
    for (int64 tile = blockIdx.x / cluster; tile < tiles; tile += gridDim.x / cluster) {
      int64 rest = tile;
      const int64 col = take(rest, across) * TILE_N, row = take(rest, down) * TILE_M;
      const int64 matrix = take(rest, p.count), split = rest + blockIdx.x % cluster;
      const int64 first = split * p.split_k;
      multiply_tile(rows_of_a(call, p, matrix).from(0, first),
                    cols_of_b(call, p, matrix).from(0, first), smaller(p.split_k, p.k - first),
                    Output::of(call, p, matrix, split), row, col, cluster);
    }
  } else {
    Scheduler<TILE_M, TILE_N, TILE_K> tiles{call, p};
    WorkTile work;
    for (uint32 number = blockIdx.x; tiles.find(number, work); number = work.number + gridDim.x) {
      const int first = work.first * TILE_K, last = smaller(work.last * TILE_K, tiles.k(work));
      multiply_tile(tiles.a(work).from(0, first), tiles.b(work).from(0, first), last - first,
                    tiles.output(work), work.row, work.col);
    }
    tiles.finish(THREADS);
  }
}
