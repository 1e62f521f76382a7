// Finishes and stores the sums that cuBLAS has left in the scratch, in rows that are aligned.
#include "../epilogue.cuh"

struct Padded {
  int64 offset, pitch;  // In bytes, and in sums.
};

extern "C" __global__ void __launch_bounds__(THREADS)
    unpad(const __grid_constant__ Call call, const __grid_constant__ Problem p,
          const Padded padded) {
  griddepcontrol_wait();
  const Stored* sums = reinterpret_cast<const Stored*>(call.scratch + padded.offset);
  // A warp takes a row at a time.
  constexpr int WARPS = THREADS / 32, IN_FLIGHT = 8;
  for (int64 line = blockIdx.x * WARPS + threadIdx.x / 32; line < p.count * p.m;
       line += gridDim.x * WARPS) {
    const Output out = Output::of(call, p, line / p.m, 0);
    const int64 row = line % p.m;
    for (int col = threadIdx.x % 32; col < p.n; col += 32 * IN_FLIGHT) {
      Accumulator values[IN_FLIGHT];
      UNROLL
      for (int i = 0; i < IN_FLIGHT; ++i)
        values[i] = convert<Accumulator>(
            col + 32 * i < p.n ? sums[line * padded.pitch + col + 32 * i] : Stored{});
      UNROLL
      for (int i = 0; i < IN_FLIGHT; ++i) out.store<1>(row, col + 32 * i, values + i);
    }
  }
}
