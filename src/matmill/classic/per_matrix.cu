// One thread for each small matrix: it loads both operands, multiplies them, and stores.
//
// M, K and N are known when this compiles, so every loop unrolls and the arrays are registers.
#include "grids.cuh"
#include "product.cuh"
#include "schemes.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) per_matrix(const Call call, const Problem p) {
  griddepcontrol_wait();
  for (int64 matrix = thread_in_grid(); matrix < p.count; matrix += threads_in_grid()) {
    const Product product(call, p, matrix);
    Matrix<M, K> a;
    Matrix<K, N> b;
    EACH(i, M) EACH(k, K) a(i, k) = product.a(i, k);
    EACH(k, K) EACH(j, N) b(k, j) = product.b(k, j);
    const Matrix<M, N> c = by_scheme(a, b);
    EACH(i, M) EACH(j, N) product.store(i, j, c(i, j));
  }
}
