// Matrix·vector as one flat loop over the multiplications, each added to its total atomically.
//
// The totals are in the scratch. Only the end of a launch orders one block after another, so
// clearing them, adding to them and storing them are three launches of this kernel.
#include "grids.cuh"
#include "product.cuh"

enum Step : int64 { CLEAR, ADD, STORE };

// Floats have 64-bit totals: a GPU's atomic add of float32 flushes subnormals to zero.
INLINE void add_atomically(uint32* total, uint32 term) {
  if constexpr (is_same<Result, boolean>) atomicOr(total, term);
  else atomicAdd(total, term);
}
INLINE void add_atomically(uint64* total, uint64 term) { atomicAdd(total, term); }
INLINE void add_atomically(float64* total, float64 term) { atomicAdd(total, term); }
INLINE void add_atomically(complex128* total, complex128 term) {
  atomicAdd(&total->real, term.real), atomicAdd(&total->imag, term.imag);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    atomic(const Call call, const Problem p, const Step step) {
  griddepcontrol_wait();
  Total* totals = reinterpret_cast<Total*>(call.scratch);
  const int64 terms = step == ADD ? p.k : 1;
  for (int64 i = thread_in_grid(); i < p.count * p.m * p.n * terms; i += threads_in_grid()) {
    int64 index = i;
    const int64 k = take(index, terms);
    Total* total = totals + index;
    const int64 col = take(index, p.n), row = take(index, p.m), matrix = index;
    const Product product(call, p, matrix);

    if (step == CLEAR) *total = {};
    if (step == ADD) add_atomically(total, convert<Total>(product.a(row, k) * product.b(k, col)));
    if (step == STORE) product.store(row, col, convert<Accumulator>(*total));
  }
}
