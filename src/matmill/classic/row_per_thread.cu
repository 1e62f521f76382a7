// Matrix·vector with one thread for each row. Where B has more columns, each is one more vector.
//
// Neighbouring threads read addresses a whole row apart, which is slow for a row-major matrix.
#include "grids.cuh"
#include "product.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    row_per_thread(const Call call, const Problem p) {
  griddepcontrol_wait();
  for (int64 index = thread_in_grid(); index < p.count * p.m; index += threads_in_grid()) {
    const int64 row = index % p.m, matrix = index / p.m;
    const Product product(call, p, matrix);
    for (int64 col = 0; col < p.n; ++col) {
      Accumulator sum = {};  // Each result starts from zero.
      for (int64 k = 0; k < p.k; ++k)
        Arithmetic::multiply_add(sum, product.a(row, k), product.b(k, col));  // sum += a * b
      product.store(row, col, sum);
    }
  }
}
