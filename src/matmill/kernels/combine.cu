// The split-K reduction: adds the partial sums, always in the same order, and finishes them.
//
// Along x a block takes neighbouring elements, so that its loads coalesce. Along y its threads
// share out each element's parts.
#include "epilogue.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    combine(const __grid_constant__ Call call, const __grid_constant__ Problem p) {
  griddepcontrol_wait();
  const int64 elements = (SCHEDULE == ROW_GROUPS ? 1 : p.count) * p.m * p.n;
  int64 element = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool is_mirrored = SCHEDULE == TRIANGLE && element % p.n > element / p.n % p.m;
  const int splits = element < elements && !is_mirrored ? p.splits : 0;
  const auto* part =
      reinterpret_cast<const Accumulator*>(call.scratch) + threadIdx.y * elements + element;

  constexpr int IN_FLIGHT = 4;
  Accumulator sum = {};
  NO_UNROLL
  for (int split = threadIdx.y; split < splits;) {
    Accumulator parts[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i, split += blockDim.y, part += blockDim.y * elements)
      parts[i] = split < splits ? *part : Accumulator{};
    UNROLL
    for (int half = IN_FLIGHT / 2; half; half /= 2) {
      UNROLL
      for (int i = 0; i < half; ++i) parts[i] = Arithmetic::add(parts[i], parts[i + half]);
    }
    sum = Arithmetic::add(sum, parts[0]);
  }

  __shared__ Accumulator sums[THREADS];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  NO_UNROLL
  for (int half = THREADS / 2; half >= blockDim.x; half /= 2) {
    if (half <= thread && thread < 2 * half) sums[thread] = sum;
    __syncthreads();
    if (thread < half) sum = Arithmetic::add(sum, sums[thread + half]);
  }
  if (threadIdx.y > 0 || !splits) return;
  const int64 col = take(element, p.n), row = take(element, p.m);
  Output::of(call, p, element, 0).store<1>(row, col, &sum);
}
