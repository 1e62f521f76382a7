// The first two parameters of every kernel: the addresses, and the sizes and strides.
#include "register_tile.cuh"
#include "constants"

enum { RECTANGLE, TRIANGLE, ROW_GROUPS, K_GROUPS, LIST };  // `Schedule` in spec.py.

// What changes from call to call.
struct Call {
  const A* a;
  const B* b;
  Out* out;
  uint8* scratch;
  uint64 alpha[2], beta[2];
  const void* offsets;  // Where each group ends, if the product is grouped.
  int64 offset_stride;
};

// Strides are in elements.
struct Strides {
  int64 row, col, batch[BATCH_RANK];
  int64 end;  // From the first element to one past the last in memory.
};

template <int RANK>
struct Nests {
  Nest<RANK> a_nests[2], b_nests[2];  // Of lines, and of K.
};
template <>
struct Nests<0> {};

struct Problem : Nests<NEST_RANK> {
  int64 m, n, k, count;
  int64 splits, split_k;  // Split-K: different blocks sum `splits` parts of this length.
  int64 batch[BATCH_RANK];
  Strides a, b, out;

  // Where matrix number `matrix` starts, for an array with these batch strides.
  INLINE int64 offset(const int64 (&strides)[BATCH_RANK], int64 matrix) const {
    return offset_in(batch, strides, matrix);
  }
};

template <class P>
INLINE auto rows_of_a(const Call& call, const P& p, int64 matrix) {
  const A* first = call.a + p.offset(p.a.batch, matrix);
  if constexpr (A_NESTED) return NestedLines<A, NEST_RANK>{first, p.a_nests};
  else return Lines<A>{first, p.a.row, p.a.col};
}

template <class P>
INLINE auto cols_of_b(const Call& call, const P& p, int64 matrix) {
  const B* first = call.b + p.offset(p.b.batch, matrix);
  if constexpr (B_NESTED) return NestedLines<B, NEST_RANK>{first, p.b_nests};
  else return Lines<B>{first, p.b.col, p.b.row};
}

// Takes the lowest digit, in base `size`, off a flat index.
template <class Index>
INLINE Index take(Index& index, Index size) {
  const Index digit = index % size;
  index /= size;
  return digit;
}
