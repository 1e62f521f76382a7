// Matrix·vector with one block for each sum: its threads read the row together, then add up.
#include "grids.cuh"
#include "product.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) reduction(const Call call, const Problem p) {
  griddepcontrol_wait();
  Accumulator* partial = &dynamic_shared<Accumulator>();
  const int me = thread_in_block(), threads = threads_in_block();
  const int64 elements = p.count * p.m * p.n;
  for (int64 element = block_in_grid(); element < elements; element += blocks_in_grid()) {
    int64 index = element;
    const int64 col = take(index, p.n), row = take(index, p.m), matrix = index;
    const Product product(call, p, matrix);

    Accumulator sum = {};
    for (int64 k = me; k < p.k; k += threads)
      Arithmetic::multiply_add(sum, product.a(row, k), product.b(k, col));
    partial[me] = sum;
    __syncthreads();

    // Fold the upper half onto the lower. Rounding up keeps the middle one of an odd number.
    for (int live = threads; live > 1; live = ceil_div(live, 2)) {
      const int partner = me + ceil_div(live, 2);
      if (partner < live) partial[me] = Arithmetic::add(partial[me], partial[partner]);
      __syncthreads();
    }
    if (me == 0) product.store(row, col, partial[0]);
  }
}
