// The textbook shared-memory kernel: the grid's blocks share out the tiles of tiled.cuh.
#include "grids.cuh"
#include "tiled.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    tiled(const Call call, const Problem p, const Extent tiles) {
  griddepcontrol_wait();
  const int tile = blockDim.x;
  for (int64 y = blockIdx.y; y < tiles.y; y += gridDim.y) {
    for (int64 x = blockIdx.x; x < tiles.x; x += gridDim.x) {
      int64 index = y * tiles.x + x;
      const int64 left = take(index, ceil_div(p.n, tile)) * tile;
      const int64 top = take(index, ceil_div(p.m, tile)) * tile, matrix = index;
      multiply_tile(Product(call, p, matrix), p, top, left);
    }
  }
}
