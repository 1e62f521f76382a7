// From sums to memory, for every kernel: round, scale, cast and store.
//
// Where K is SPLIT, the sums go unrounded to the start of the scratch, for combine.cu.
#include "arithmetic.cuh"

// One matrix of the result, or one split's share of it.
struct Output {
  using Element = Either<SPLIT, Sum, Out>;
  const Call& call;
  Element* first;
  int64 m, n, row_stride, col_stride;

  static INLINE Output of(const Call& call, const Problem& p, int64 matrix, int64 split) {
    if constexpr (SPLIT) {
      Element* partials = reinterpret_cast<Element*>(call.scratch);
      return {call, partials + (split * p.count + matrix) * p.m * p.n, p.m, p.n, p.n, 1};
    } else {
      Element* out = reinterpret_cast<Element*>(call.out) + p.offset(p.out.batch, matrix);
      return {call, out, p.m, p.n, p.out.row, p.out.col};
    }
  }

  // N neighbours in a row, from a column that N divides. Those outside the matrix are dropped.
  template <int N>
  INLINE void store(int64 row, int64 col, const Sum* sums) const {
    if (row < m) store_run<N>(first + row * row_stride + col * step(), span(col, n, N), sums);
  }

  // The same, in several rows that are `apart`.
  template <int ROWS, int N>
  INLINE void store_rows(int64 row, int apart, int64 col, const Sum (&sums)[ROWS][N]) const {
    const int rows = span(row, m, ROWS * apart), valid = span(col, n, N);
    Element* to = first + row * row_stride + col * step();
    UNROLL
    for (int i = 0; i < ROWS; ++i, to += apart * row_stride)
      store_run<N>(to, i * apart < rows ? valid : 0, sums[i]);
  }

  INLINE int64 step() const { return OUT_WIDTH > 1 ? 1 : col_stride; }

  template <int N>
  INLINE void store_run(Element* to, int valid, const Sum* sums) const {
    constexpr int WIDTH = smaller(N, OUT_WIDTH);
    UNROLL
    for (int i = 0; i < N; i += WIDTH, to += WIDTH * step()) {
      Vector<Element, WIDTH> old = {}, values = {};
      if constexpr (HAS_BETA && !SPLIT) old = load_some<WIDTH>(to, valid - i);
      UNROLL
      for (int j = 0; j < WIDTH; ++j) values.set(j, stored(sums[i + j], old[j]));
      store_some(to, values, valid - i);
    }
  }

  template <class T, class Old = Element>
  INLINE Old stored(T sum, Old old = {}) const {
    if constexpr (SPLIT) return sum;
    else return Arithmetic::finish(call, sum, old);
  }
};
