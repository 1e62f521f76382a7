// The first two parameters of every kernel, and the arithmetic of sums.
//
// A, B and Out are the arrays' element types. Operands are cast to Result and summed as Sum.
// Where the product is MODULAR they keep their true values, and the sums are exact.
#include "modular.cuh"
#include "patch.cuh"
#include "constants"

// What changes from call to call.
struct Call {
  const A* a;
  const B* b;
  Out* out;
  uint8* scratch;
  uint64 alpha[2], beta[2];

  // An integer alpha and beta leave their second words free for this.
  INLINE Modulus modulus() const { return {int64(alpha[1]), same_bytes<double>(beta[1])}; }
};

// In elements.
struct Strides {
  int64 row, col, batch[BATCH_RANK];
  int64 end;  // From the first element to one past the last in memory.
};

struct Problem {
  int64 m, n, k, count;
  int64 splits, split_k;  // K is summed in `splits` parts of this length, by different blocks.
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

// What an element is multiplied as.
template <class T>
using Factor = Either<!MODULAR, Sum, Either<(sizeof(T) < 4), int32, T>>;

template <class T>
INLINE Factor<T> to_factor(T element) {
  return convert<Factor<T>>(convert<Result>(element));
}

// Truth is combined by OR, so that no count of it can wrap to false.
template <class T>
INLINE T add(T x, T y) {
  if constexpr (same<Result, boolean>) return x | y;
  else return x + y;
}

template <class T, class X, class Y>
INLINE void multiply_add(T& sum, X x, Y y) {
  if constexpr (same<T, Wide>) sum.add_product(x, y);
  else if constexpr (same<Result, boolean>) sum |= x & y;
  else if constexpr (is_integer<T>) sum += x * y;
  else if constexpr (is_complex<T>) {
    sum.real = fma(-x.imag, y.imag, fma(x.real, y.real, sum.real));
    sum.imag = fma(x.imag, y.real, fma(x.real, y.imag, sum.imag));
  } else sum = fma(x, y, sum);
}

// sums += x @ y, for two Runs.
template <int DEPTH, class X, class Y, int ROWS, int COLS>
INLINE void multiply_runs(Sum (&sums)[ROWS][COLS], const X& x, const Y& y) {
  UNROLL
  for (int k = 0; k < DEPTH; ++k) {
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      UNROLL
      for (int j = 0; j < COLS; ++j)
        multiply_add(sums[i][j], to_factor(x.at(i, k)), to_factor(y.at(j, k)));
    }
  }
}
