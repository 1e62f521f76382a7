// Any product at all, on CUDA cores: see tile.cuh.
#include "tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    general(const __grid_constant__ Call call, const __grid_constant__ Products p) {
  griddepcontrol_wait();
  multiply_all_tiles(call, p);
}
