// A batch as one large product. One launch gathers each operand's matrices into a large matrix,
// and a second multiplies the two, with one thread for each element that is wanted.
//
//   stacked:  A0      block-diagonal:  A0 0  0
//             A1                       0  A1 0
//             A2                       0  0  A2
#include "grids.cuh"
#include "product.cuh"

enum Step : int64 { GATHER, MULTIPLY };

// A large row-major matrix in the scratch, of `down` × `across` blocks that are `rows` × `cols`.
// An operand that all the products share is a single block.
struct Large {
  int64 offset, rows, cols, down, across;

  INLINE int64 pitch() const { return across * cols; }
  INLINE Result* block(const Call& call, int64 matrix) const {
    Result* first = reinterpret_cast<Result*>(call.scratch + offset);
    return first + matrix % down * rows * pitch() + matrix % across * cols;
  }
};

template <class Read>
INLINE void gather(const Call& call, const Large& large, Read read) {
  const int64 elements = large.down * large.rows * large.pitch();
  for (int64 i = thread_in_grid(); i < elements; i += threads_in_grid()) {
    int64 index = i;
    const int64 col = take(index, large.cols), block_col = take(index, large.across);
    const int64 row = take(index, large.rows), matrix = index;
    const bool is_filled = block_col == matrix % large.across;
    large.block(call, 0)[i] = convert<Result>(is_filled ? read(matrix, row, col) : Accumulator{});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    composite(const Call call, const Problem p, const Large a, const Large b, const Step step) {
  griddepcontrol_wait();
  if (step == GATHER) {
    gather(call, a, [&](int64 i, int64 row, int64 k) { return Product(call, p, i).a(row, k); });
    gather(call, b, [&](int64 i, int64 k, int64 col) { return Product(call, p, i).b(k, col); });
    return;
  }
  // The zero blocks are left out: they would cost count² times the work, and turn Inf into NaN.
  for (int64 i = thread_in_grid(); i < p.count * p.m * p.n; i += threads_in_grid()) {
    int64 index = i;
    const int64 col = take(index, p.n), row = take(index, p.m), matrix = index;
    const Result* x = a.block(call, matrix) + row * a.pitch();
    const Result* y = b.block(call, matrix) + col;
    Accumulator sum = {};
    for (int64 k = 0; k < p.k; ++k)
      Arithmetic::multiply_add(sum, to_factor(x[k]), to_factor(y[k * b.pitch()]));
    Product(call, p, matrix).store(row, col, sum);
  }
}
