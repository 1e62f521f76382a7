// One block multiplies one tile, of any type and strides, on ordinary cores.
//
// Slices of both operands, TILE_K deep, pass through shared memory, already cast to the type of
// the sums. Each thread keeps a THREAD_M × THREAD_N patch of sums in registers, so a value read
// from shared memory is used many times. The next slice is fetched while this one is multiplied.
#include "epilogue.cuh"

// A thread's patch is made of runs of neighbours, one shared-memory load each.
constexpr int RUN =
    smaller(ceil_div(16, sizeof(Sum)), (THREAD_M | THREAD_N) & -(THREAD_M | THREAD_N));
constexpr int THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;
static_assert(THREADS_M * THREADS_N == THREADS);

// One long chain of float additions drifts, so sums start afresh after each CHAIN products.
constexpr bool LONG_SUMS = CHAIN > 0;

// Lines (rows of A, or columns of B) by depth. The padding spreads stores over the banks.
template <class T, int LINES>
struct alignas(16) Slice {
  Factor<T> at[TILE_K][LINES + 16 / sizeof(Factor<T>)];
};

// Moves slices of one operand: memory to registers, then registers to shared memory.
// Neighbouring threads take neighbours in memory, WIDTH each, which lie ALONG_K or across it.
template <class T, int LINES, bool ALONG_K, int WIDTH>
struct Fetcher {
  static constexpr int ACROSS = (ALONG_K ? TILE_K : LINES) / WIDTH,
                       OUTER = ALONG_K ? LINES : TILE_K;
  static constexpr int JUMP = THREADS / ACROSS;  // From one of a thread's vectors to its next.
  static constexpr int EACH = ceil_div(OUTER, JUMP);

  const int inner = threadIdx.x % ACROSS * WIDTH, outer = threadIdx.x / ACROSS;
  const T* next;
  int64 jump, step;
  int lines;
  Vector<T, WIDTH> held[EACH];

  INLINE Fetcher(Lines<T> source, int lines) : lines(lines) {
    next = (ALONG_K ? source.from(outer, inner) : source.from(inner, outer)).first;
    jump = JUMP * (ALONG_K ? source.line_stride : source.k_stride);
    step = TILE_K * source.k_stride;
  }

  // The threads need not divide the slice evenly.
  INLINE bool has(int i) const {
    return (THREADS % ACROSS == 0 || outer < JUMP) &&
           ((i + 1) * JUMP <= OUTER || outer + i * JUMP < OUTER);
  }

  INLINE void fetch(int depth) {
    const int inner_end = ALONG_K ? depth : lines, outer_end = ALONG_K ? lines : depth;
    if (depth == TILE_K && lines == LINES) {
      UNROLL
      for (int i = 0; i < EACH; ++i)
        if (has(i)) held[i] = load<WIDTH>(next + i * jump);
    } else {
      UNROLL
      for (int i = 0; i < EACH; ++i)
        held[i] =
            load_some<WIDTH>(next + i * jump, outer + i * JUMP < outer_end ? inner_end - inner : 0);
    }
    next += step;
  }

  INLINE void stash(Slice<T, LINES>& slice) const {
    UNROLL
    for (int i = 0; i < EACH; ++i) {
      UNROLL
      for (int j = 0; j < WIDTH; ++j) {
        const int far = outer + i * JUMP, near = inner + j;
        if (has(i)) (ALONG_K ? slice.at[near][far] : slice.at[far][near]) = to_factor(held[i][j]);
      }
    }
  }
};

template <int COUNT, int APART, class T>
INLINE void read_runs(T (&values)[COUNT], const T* first) {
  UNROLL
  for (int i = 0; i < COUNT; i += RUN) {
    const auto run = load<RUN>(first + i * APART);
    UNROLL
    for (int j = 0; j < RUN; ++j) values[i + j] = run[j];
  }
}

// The tile at (row, col) of `out`, summed over `depth` from where `a` and `b` begin.
INLINE void multiply_tile(Lines<A> a, Lines<B> b, int64 depth, Output out, int64 row, int64 col) {
  __shared__ Slice<A, TILE_M> a_slices[2];
  __shared__ Slice<B, TILE_N> b_slices[2];
  Fetcher<A, TILE_M, A_ALONG_K, A_WIDTH> from_a(a.from(row, 0), span(row, out.m, TILE_M));
  Fetcher<B, TILE_N, B_ALONG_K, B_WIDTH> from_b(b.from(col, 0), span(col, out.n, TILE_N));
  if constexpr (SPLIT) {  // What locates partial sums would not last the loop in registers.
    out.first += row * out.row_stride + col;
    out.m = from_a.lines, out.n = from_b.lines, row = col = 0;
  }
  const int my_row = threadIdx.x / THREADS_N * RUN, my_col = threadIdx.x % THREADS_N * RUN;
  Sum sums[THREAD_M][THREAD_N] = {}, earlier[THREAD_M][THREAD_N] = {};

  from_a.fetch(span(0, depth, TILE_K)), from_b.fetch(span(0, depth, TILE_K));
  int turn = 0;
  for (int64 done = TILE_K; done < depth + TILE_K; done += TILE_K, turn ^= 1) {
    from_a.stash(a_slices[turn]), from_b.stash(b_slices[turn]);
    __syncthreads();
    if (const int coming = span(done, depth, TILE_K)) from_a.fetch(coming), from_b.fetch(coming);
    UNROLL
    for (int k = 0; k < TILE_K; ++k) {
      Factor<A> x[THREAD_M];
      Factor<B> y[THREAD_N];
      read_runs<THREAD_M, THREADS_M>(x, &a_slices[turn].at[k][my_row]);
      read_runs<THREAD_N, THREADS_N>(y, &b_slices[turn].at[k][my_col]);
      UNROLL
      for (int i = 0; i < THREAD_M * THREAD_N; ++i)
        Arithmetic::multiply_add(sums[i / THREAD_N][i % THREAD_N], x[i / THREAD_N],
                                 y[i % THREAD_N]);
    }
    if (LONG_SUMS && (done % larger(CHAIN, 1) == 0 || done >= depth)) {
      UNROLL
      for (int i = 0; i < THREAD_M * THREAD_N; ++i) {
        Sum &sum = sums[i / THREAD_N][i % THREAD_N], &total = earlier[i / THREAD_N][i % THREAD_N];
        total = total + sum, sum = {};
      }
    }
  }
  UNROLL
  for (int i = 0; i < THREAD_M; ++i) {
    UNROLL
    for (int j = 0; j < THREAD_N; j += RUN)
      out.store<RUN>(row + my_row + i / RUN * RUN * THREADS_M + i % RUN,
                     col + my_col + j * THREADS_N, &(LONG_SUMS ? earlier : sums)[i][j]);
  }
  __syncthreads();  // The block's next tile reuses the slices.
}

// The grid's blocks share out the tiles of every matrix, and of every part of a split K.
INLINE void multiply_all_tiles(const Call& call, const Problem& p) {
  const int64 down = ceil_div(p.m, TILE_M), across = ceil_div(p.n, TILE_N);
  for (int64 tile = blockIdx.x; tile < down * across * p.count * p.splits; tile += gridDim.x) {
    int64 rest = tile;
    const int64 col = take(rest, across) * TILE_N, row = take(rest, down) * TILE_M;
    const int64 matrix = take(rest, p.count), split = rest, first = split * p.split_k;
    multiply_tile(rows_of_a(call, p, matrix).from(0, first),
                  cols_of_b(call, p, matrix).from(0, first), smaller(p.split_k, p.k - first),
                  Output::of(call, p, matrix, split), row, col);
  }
}
