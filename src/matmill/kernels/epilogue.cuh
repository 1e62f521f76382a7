// The epilogue of every kernel: it finishes the accumulators and stores them.
//
// With split-K (SPLIT_K), partial sums go unrounded to the start of the scratch, for combine.cu.
#include "arithmetic.cuh"

// One matrix of the result, or one split's share of it.
struct Output {
  using Element = conditional_t<SPLIT_K, Accumulator, Out>;
  const Call& call;
  Element* first;
  int64 m, n, row_stride, col_stride;

  static INLINE Output of(const Call& call, const Problem& p, int64 matrix, int64 split) {
    if constexpr (SPLIT_K) {
      Element* partials = reinterpret_cast<Element*>(call.scratch);
      const int64 slab = SCHEDULE == ROW_GROUPS ? split : split * p.count + matrix;
      return {call, partials + slab * p.m * p.n, p.m, p.n, p.n, 1};
    } else {
      Element* out = reinterpret_cast<Element*>(call.out) + p.offset(p.out.batch, matrix);
      return {call, out, p.m, p.n, p.out.row, p.out.col};
    }
  }

  // Stores N neighbours in a row, from a column that N divides. Any outside the matrix are dropped.
  template <int N>
  INLINE void store(int64 row, int64 col, const Accumulator* acc) const {
    if (row < m)
      store_run<N>(first + row * row_stride + col * col_step(), valid_count(col, n, N), acc);
  }

  // The same, in several rows that are `row_step` apart.
  template <int ROWS, int N>
  INLINE void store_rows(int64 row, int row_step, int64 col,
                         const Accumulator (&acc)[ROWS][N]) const {
    const int rows = valid_count(row, m, ROWS * row_step), valid = valid_count(col, n, N);
    Element* to = first + row * row_stride + col * col_step();
    UNROLL
    for (int i = 0; i < ROWS; ++i, to += row_step * row_stride)
      store_run<N>(to, i * row_step < rows ? valid : 0, acc[i]);
  }

  INLINE int64 col_step() const { return OUT_WIDTH > 1 ? 1 : col_stride; }

  template <int N>
  INLINE void store_run(Element* to, int valid, const Accumulator* acc) const {
    constexpr int WIDTH = smaller(N, OUT_WIDTH);
    UNROLL
    for (int i = 0; i < N; i += WIDTH, to += WIDTH * col_step()) {
      Vector<Element, WIDTH> old = {}, values = {};
      if constexpr (HAS_BETA && !SPLIT_K) old = load_partial<WIDTH>(to, valid - i);
      UNROLL
      for (int j = 0; j < WIDTH; ++j) values.set(j, finish(acc[i + j], old[j]));
      store_partial(to, values, valid - i);
    }
  }

  template <class T, class Old = Element>
  INLINE Old finish(T sum, Old old = {}) const {
    if constexpr (SPLIT_K) return sum;
    else return Arithmetic::finish(call, sum, old);
  }
};
