// The general kernel, which runs only if the operands hold an outlier: see formats.cuh.
#include "../tile.cuh"
#include "scheme.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    fallback(const __grid_constant__ Call call, const __grid_constant__ Problem p,
             const __grid_constant__ Packing packing) {
  griddepcontrol_wait();
  if (!Scheme(call, p, packing, 0, 0).usable) multiply_all_tiles(call, p);
}
