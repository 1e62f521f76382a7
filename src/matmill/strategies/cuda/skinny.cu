// Products that are one pass over memory: vectors, few rows, a short K, or a small result.
//
// Nothing is staged. Each thread loads its own patches straight into registers, several at a time,
// and the block's threads are laid over M, N, K and the batch so that neighbours read neighbours.
// Threads that share a result add up in a fixed tree, so every run gives the same bits.
#include "epilogue.cuh"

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
  int64 across, down, groups;
};

// One thread's view of one operand.
template <class T, int LINES, bool ALONG_K, int WIDTH, bool LOOSE>
struct Reader {
  using Held = Runs<T, LINES, DEPTH, ALONG_K, WIDTH, LOOSE>;
  static constexpr int RUN = Held::RUN;
  Lines<T> source;
  int apart, lines;  // From one run to the next, and from its first line to the operand's end.

  INLINE Reader(Lines<T> all, int64 first, int64 end, const Axis& axis)
      : source(all.from(first, 0)),
        apart(RUN * axis.lanes()),
        lines(span(first, end, LINES * apart)) {}

  // Whether the operand ends inside one of the runs.
  INLINE bool ragged() const { return lines % RUN && (lines & (apart - 1)) < RUN; }

  INLINE void read_if(bool inside, Held& held, int64 k) const {
    UNROLL
    for (int i = 0; i < Held::COUNT; ++i)
      held.runs[i].read_if(inside && i * apart < lines, source.from(i * apart, k));
  }

  INLINE Held read_carefully(int64 k, int depth) const {
    Held held;
    UNROLL
    for (int i = 0; i < Held::COUNT; ++i)
      held.runs[i].read(source.from(i * apart, k), span(i * apart, lines, RUN), depth);
    return held;
  }
};

using Rows = Reader<A, PATCH_M, A_ALONG_K, A_WIDTH, A_LOOSE>;
using Cols = Reader<B, PATCH_N, B_ALONG_K, B_WIDTH, B_LOOSE>;
constexpr int SUMS = PATCH_M * PATCH_N;

// Leaves the total over all K lanes in the first of them: within warps, then between them.
INLINE void add_across_lanes(Sum (&sums)[PATCH_M][PATCH_N], const Axis& k) {
  const int first = 1 << int(k.shift), end = first * k.lanes();
  for (int mask = first; mask < smaller(end, 32); mask *= 2) {
    UNROLL
    for (int i = 0; i < SUMS; ++i) {
      Sum& sum = sums[i / PATCH_N][i % PATCH_N];
      sum = Arithmetic::add(sum, exchange(sum, mask));
    }
  }
  const int apart = larger(first, 32);
  if (apart >= end) return;
  constexpr int AT_ONCE = smaller<int>(SUMS, 64 / sizeof(Sum));
  __shared__ Sum offered[AT_ONCE][THREADS];
  UNROLL
  for (int done = 0; done < SUMS; done += AT_ONCE) {
    __syncthreads();
    UNROLL
    for (int i = done; i < done + AT_ONCE; ++i)
      offered[i - done][threadIdx.x] = sums[i / PATCH_N][i % PATCH_N];
    __syncthreads();
    for (int other = apart; other < end && k.lane() == 0; other += apart) {
      UNROLL
      for (int i = done; i < done + AT_ONCE; ++i) {
        Sum& sum = sums[i / PATCH_N][i % PATCH_N];
        sum = Arithmetic::add(sum, offered[i - done][threadIdx.x + other]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    skinny(const __grid_constant__ Call call, const __grid_constant__ Problem p,
           const __grid_constant__ Layout layout) {
  await_earlier_kernels();
  uint32 split = blockIdx.x, group;
  if constexpr (BATCH_FIRST) group = take(split, uint32(layout.groups));
  const int64 col = int64(take(split, uint32(layout.across))) * PATCH_N * layout.n.lanes() +
                    layout.n.lane() * Cols::RUN;
  const int64 row = int64(take(split, uint32(layout.down))) * PATCH_M * layout.m.lanes() +
                    layout.m.lane() * Rows::RUN;
  if constexpr (!BATCH_FIRST) group = take(split, uint32(layout.groups));
  const int64 matrix = int64(group) * layout.batch.lanes() + layout.batch.lane();
  const Rows a(rows_of_a(call, p, matrix), row, p.m, layout.m);
  const Cols b(cols_of_b(call, p, matrix), col, p.n, layout.n);

  const int jump = DEPTH * layout.k.lanes();
  const int64 start = split * p.split_k + DEPTH * layout.k.lane();
  const int64 end = matrix < p.count ? smaller(p.k, (split + 1) * p.split_k) : 0;
  // Whole patches, IN_FLIGHT at a time; then whatever is ragged, or too near an operand's end.
  constexpr int MARGIN = larger(A_LOOSE * 3 / sizeof(A), B_LOOSE * 3 / sizeof(B));
  const int64 safe_end = MARGIN ? smaller(end, p.k - MARGIN) : end;
  const int64 whole = a.ragged() || b.ragged() ? 0 : safe_end / DEPTH * DEPTH;
  Sum sums[PATCH_M][PATCH_N] = {};
  NO_UNROLL
  for (int64 k = start; k < whole; k += IN_FLIGHT * jump) {
    const int left = span(k, whole, IN_FLIGHT * jump);
    Rows::Held x[IN_FLIGHT];
    Cols::Held y[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i)
      a.read_if(i * jump < left, x[i], k + i * jump),
          b.read_if(i * jump < left, y[i], k + i * jump);
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) multiply_runs<DEPTH>(sums, x[i], y[i]);
  }
  NO_UNROLL
  for (int64 k = start < whole ? whole + ((start - whole) & (jump - 1)) : start; k < end;
       k += jump) {
    const int depth = span(k, end, DEPTH);
    multiply_runs<DEPTH>(sums, a.read_carefully(k, depth), b.read_carefully(k, depth));
  }

  add_across_lanes(sums, layout.k);
  if (layout.k.lane() != 0 || matrix >= p.count) return;
  const Output out = Output::of(call, p, matrix, split);
  UNROLL
  for (int i = 0; i < PATCH_M; ++i) {
    UNROLL
    for (int j = 0; j < PATCH_N; j += Cols::RUN)
      out.store<Cols::RUN>(row + Rows::Held::position(i, 0, layout.m.lanes()),
                           col + Cols::Held::position(j, 0, layout.n.lanes()), &sums[i][j]);
  }
}
