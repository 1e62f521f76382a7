// Sums a Gram product's diagonal again, in many short chains: see squares.py.
//
// A block takes LINES rows of A at a time, and its other threads lie along K.
#include "arithmetic.cuh"

constexpr bool HERMITIAN = A_CONJUGATED != B_CONJUGATED;

INLINE Out on_diagonal(Out value) {
  if constexpr (HERMITIAN) return convert<Out>(part_of(value, 0));
  else return value;
}

// Of every STEP-th element of a row, from the first.
template <class Sum, int STEP, class Row>
INLINE Sum sum_squares(const Row& row, int64 length) {
  Sum total{};
  for (int64 k = 0; k < length; k += IN_FLIGHT * STEP) {
    const Row rest = row.from(0, k);
    A elements[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i)
      elements[i] = rest.load_if(k + i * STEP < length, 0, i * STEP)[0];
    Sum sum{};
    UNROLL
    for (const A x : elements)
      Arithmetic::multiply_add(sum, to_factor<A_CONJUGATED>(x), to_factor<B_CONJUGATED>(x));
    total = total + sum;
  }
  return total;
}

// A template, so that only a kernel that calls it compiles it.
template <class Sum>
INLINE void sum_diagonal(const Call& call, const Problem& p) {
  __shared__ Sum sums[THREADS];
  const int64 bands = ceil_div(p.m, LINES), k = threadIdx.x / LINES;
  for (int64 index = blockIdx.x; index < bands * p.count; index += gridDim.x) {
    int64 matrix = index;
    const int64 row = take(matrix, bands) * LINES + threadIdx.x % LINES;
    const auto elements = rows_of_a(call, p, matrix).from(row, k);
    Sum sum = sum_squares<Sum, THREADS / LINES>(elements, row < p.m ? p.k - k : 0);
    for (int mask = LINES; mask < 32; mask *= 2) sum = sum + shuffle_xor(sum, mask);
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (k == 0 && row < p.m) {
      for (int other = 32; other < THREADS; other += 32) sum = sum + sums[threadIdx.x + other];
      call.out[p.offset(p.out.batch, matrix) + row * (p.out.row + p.out.col)] =
          on_diagonal(Arithmetic::finish(call, sum, Out{}));
    }
    __syncthreads();
  }
}
