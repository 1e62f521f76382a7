// Sums a Gram product's diagonal again, in many short chains: see squares.py.
//
// The Problem's result is that diagonal, as a column. A block takes LINES rows of A and one split
// of K at a time, and its other threads lie along K. If A lies BY_ROWS, each warp has a row.
#include "epilogue.cuh"

constexpr int STEP = THREADS / LINES;  // Along K, between a thread's elements.
constexpr int64 FRESH_SUM = 1024 * IN_FLIGHT * STEP;

template <class Row>
INLINE Accumulator sum_squares(const Row& row, int64 start, int64 end) {
  Accumulator total{};
  for (int64 k = start; k < end; k += IN_FLIGHT * STEP) {
    const Row rest = row.from(0, k);
    A elements[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i)
      elements[i] = rest.load_if(k + i * STEP < end, 0, i * STEP)[0];
    Accumulator sum{};
    UNROLL
    for (const A x : elements)
      Arithmetic::multiply_add(sum, to_factor<A_CONJUGATED>(x), to_factor<B_CONJUGATED>(x));
    total = total + sum;
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    diagonal(const __grid_constant__ Call call, const __grid_constant__ Problem p) {
  griddepcontrol_wait();
  __shared__ Accumulator sums[THREADS];
  const int64 bands = ceil_div(p.m, LINES);
  const int line = BY_ROWS ? threadIdx.x / STEP : threadIdx.x % LINES;
  const int lane = BY_ROWS ? threadIdx.x % STEP : threadIdx.x / LINES;
  for (int64 index = blockIdx.x; index < bands * p.splits * p.count; index += gridDim.x) {
    int64 matrix = index;
    const int64 row = take(matrix, bands) * LINES + line;
    const int64 split = take(matrix, p.splits), start = split * p.split_k;
    const int64 end = row < p.m ? smaller(p.k, start + p.split_k) : 0;
    const auto elements = rows_of_a(call, p, matrix).from(row, 0);
    Accumulator sum{};
    for (int64 k = start + lane; k < end; k += FRESH_SUM)
      sum = sum + sum_squares(elements, k, smaller(end, k + FRESH_SUM));
    for (int mask = BY_ROWS ? 1 : LINES; mask < 32; mask *= 2) sum = sum + shuffle_xor(sum, mask);
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (lane == 0) {
      for (int other = 32; !BY_ROWS && other < THREADS; other += 32)
        sum = sum + sums[threadIdx.x + other];
      Output::of(call, p, matrix, split).store<1>(row, 0, &sum);
    }
    __syncthreads();
  }
}
