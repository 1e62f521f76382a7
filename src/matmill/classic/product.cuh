// One product of the batch, element by element, whatever its types and strides.
#include "../kernels/epilogue.cuh"

struct Product {
  Lines<A> rows;
  Lines<B> cols;
  Output out;

  INLINE Product(const Call& call, const Problem& p, int64 matrix)
      : rows(rows_of_a(call, p, matrix)),
        cols(cols_of_b(call, p, matrix)),
        out(Output::of(call, p, matrix, 0)) {
    if constexpr (LISTED) {  // The matrices lie apart, and the call holds tables of addresses.
      rows.first = reinterpret_cast<const A* const*>(call.a)[matrix];
      cols.first = reinterpret_cast<const B* const*>(call.b)[matrix];
      out.first = reinterpret_cast<Out* const*>(call.out)[matrix];
    }
  }

  INLINE Accumulator a(int64 row, int64 k) const {
    return to_factor<A_CONJUGATED>(*rows.from(row, k).first);
  }
  INLINE Accumulator b(int64 k, int64 col) const {
    return to_factor<B_CONJUGATED>(*cols.from(col, k).first);
  }
  INLINE void store(int64 row, int64 col, Accumulator sum) const { out.store<1>(row, col, &sum); }
};
