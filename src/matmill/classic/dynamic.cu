// Dynamic parallelism: each thread of a parent grid launches the tiled kernel for one matrix.
//
// The parent cannot wait for its children, but its stream does.
#include "grids.cuh"
#include "tiled.cuh"

struct Matrices {
  int64 first, end;
};

__global__ void __launch_bounds__(TILE* TILE)
    child(const Call call, const Problem p, const int64 matrix) {
  const int64 across = ceil_div(p.n, TILE);
  const int64 top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
  multiply_tile(Product(call, p, matrix), p, top, left);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    dynamic(const Call call, const Problem p, const Matrices matrices) {
  const int64 matrix = matrices.first + thread_in_grid();
  if (matrix >= matrices.end) return;
  const uint32 tiles = ceil_div(p.m, TILE) * ceil_div(p.n, TILE);
  const uint32 shared = 2 * TILE * TILE * sizeof(Accumulator);
  if (launch_child<child>({tiles, 1, 1}, {TILE, TILE, 1}, shared, call, p, matrix)) return;

  // Other streams have filled the device's queue of launches. Slow is better than unwritten.
  const Product product(call, p, matrix);
  for (int64 row = 0; row < p.m; ++row) {
    for (int64 col = 0; col < p.n; ++col) {
      Accumulator sum = {};
      for (int64 k = 0; k < p.k; ++k)
        Arithmetic::multiply_add(sum, product.a(row, k), product.b(k, col));
      product.store(row, col, sum);
    }
  }
}
