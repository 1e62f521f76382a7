// The first two parameters of every kernel: the addresses, and the sizes and strides.
#include "register_tile.cuh"
#include "constants"

// What changes from call to call.
struct Call {
  const A* a;
  const B* b;
  Out* out;
  uint8* scratch;
  uint64 alpha[2], beta[2];
};

// Strides are in elements.
struct Strides {
  int64 row, col, batch[BATCH_RANK];
  int64 end;  // From the first element to one past the last in memory.
};

struct Problem {
  int64 m, n, k, count;
  int64 splits, split_k;  // Split-K: different blocks sum `splits` parts of this length.
  int64 batch[BATCH_RANK];
  Strides a, b, out;

  // Where matrix number `matrix` starts, for an array with these batch strides.
  INLINE int64 offset(const int64 (&strides)[BATCH_RANK], int64 matrix) const {
    return offset_in(batch, strides, matrix);
  }
};

INLINE Lines<A> rows_of_a(const Call& call, const Problem& p, int64 matrix) {
  return {call.a + p.offset(p.a.batch, matrix), p.a.row, p.a.col};
}

INLINE Lines<B> cols_of_b(const Call& call, const Problem& p, int64 matrix) {
  return {call.b + p.offset(p.b.batch, matrix), p.b.col, p.b.row};
}

// Takes the lowest digit, in base `size`, off a flat index.
template <class Index>
INLINE Index take(Index& index, Index size) {
  const Index digit = index % size;
  index /= size;
  return digit;
}
