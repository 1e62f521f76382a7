// The split-K reduction: adds the partial sums, always in the same order, and finishes them.
//
// LANES threads share an element: one where the splits are few, or else a warp.
#include "epilogue.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    combine(const __grid_constant__ Call call, const __grid_constant__ Problem p) {
  griddepcontrol_wait();
  const Accumulator* partials = reinterpret_cast<const Accumulator*>(call.scratch);
  const int64 elements = (SCHEDULE == ROW_GROUPS ? 1 : p.count) * p.m * p.n;
  const int64 thread = int64(blockIdx.x) * THREADS + threadIdx.x;
  int64 element = thread / LANES;
  if (element >= elements) return;
  if (SCHEDULE == TRIANGLE && element % p.n > element / p.n % p.m) return;  // mirror.cu follows.

  constexpr int IN_FLIGHT = 4;
  Accumulator acc[IN_FLIGHT] = {};
  for (int64 first = thread % LANES; first < p.splits; first += IN_FLIGHT * LANES) {
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (const int64 split = first + i * LANES; split < p.splits)
        acc[i] = Arithmetic::add(acc[i], partials[split * elements + element]);
  }
  Accumulator sum =
      Arithmetic::add(Arithmetic::add(acc[0], acc[1]), Arithmetic::add(acc[2], acc[3]));
  UNROLL
  for (int mask = LANES / 2; mask; mask /= 2) sum = Arithmetic::add(sum, shuffle_xor(sum, mask));

  const int64 col = take(element, p.n), row = take(element, p.m);
  if (thread % LANES == 0) Output::of(call, p, element, 0).store<1>(row, col, &sum);
}
