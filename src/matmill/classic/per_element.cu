// One thread for each element of each result: the first kernel that everyone writes.
//
// Each loop strides by the whole grid, so a grid of any size covers every element exactly once.
#include "grids.cuh"
#include "product.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    per_element(const Call call, const Problem p, const Extent elements) {
  griddepcontrol_wait();
  for (int64 y = thread_y(); y < elements.y; y += threads_y()) {
    for (int64 x = thread_x(); x < elements.x; x += threads_x()) {
      // Neighbouring threads take neighbouring columns, so that they read B and write together.
      int64 index = y * elements.x + x;
      const int64 col = take(index, p.n), row = take(index, p.m), matrix = index;
      const Product product(call, p, matrix);
      Accumulator sum = {};
      for (int64 k = 0; k < p.k; ++k)
        Arithmetic::multiply_add(sum, product.a(row, k), product.b(k, col));  // sum += a * b
      product.store(row, col, sum);
    }
  }
}
