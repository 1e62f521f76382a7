// What it means to multiply two elements, to add the products, and to finish their sum.
//
// Every kernel computes through `Arithmetic`, so a new arithmetic is one more struct here.
// A, B and Out are the arrays' element types, Result is the product's, and Accumulator the sums'.
#include "modular.cuh"
#include "problem.cuh"

using Modulus = AnyModulus<MODULUS_BYTES == 8>;

// Floats round and integers wrap, as in NumPy.
struct PlainArithmetic {
  // What an element of type T is multiplied as, on CUDA cores.
  template <class T>
  using Factor = Accumulator;

  // The integer that tensor cores cut it from: itself, or its cast if the result is no wider.
  template <class T>
  using Integer =
      conditional_t<is_integer<T> && sizeof(T) < sizeof(Result), T, Signed<sizeof(Result)>>;

  template <class T>
  static INLINE T add(T x, T y) {
    return x + y;
  }

  template <class T>
  static INLINE void multiply_add(T& sum, T x, T y) {
    if constexpr (is_integer<T>) sum += x * y;
    else if constexpr (is_complex<T>) {
      sum.real = fma(-x.imag, y.imag, fma(x.real, y.real, sum.real));
      // A Gram product's two triangles must round alike.
      if constexpr (GRAM) sum.imag += unfused(x.real, y.imag) + unfused(x.imag, y.real);
      else sum.imag = fma(x.imag, y.real, fma(x.real, y.imag, sum.imag));
    } else sum = fma(x, y, sum);
  }

  // Returns alpha · sum + beta · old, where `old` is what out held.
  template <class T>
  static INLINE Out finish(const Call& call, T sum, Out old) {
    if constexpr (!HAS_ALPHA && !HAS_BETA) return convert<Out>(convert<Result>(sum));
    else {
      // A half that is scaled into its own type is rounded once, at the end.
      Scale value =
          is_same<Result, Out> ? convert<Scale>(sum) : convert<Scale>(convert<Result>(sum));
      if constexpr (HAS_ALPHA) value = scalar(call.alpha) * value;
      if constexpr (!is_complex<Result>) value = real_part(value);  // Not Inf · 0 in a complex out.
      if constexpr (HAS_BETA) value = value + scalar(call.beta) * convert<Scale>(old);
      return convert<Out>(convert<Common>(value));
    }
  }

 private:
  static INLINE float unfused(float x, float y) { return __fmul_rn(x, y); }
  static INLINE double unfused(double x, double y) { return __dmul_rn(x, y); }

  static INLINE Scale scalar(const uint64 (&words)[2]) {
    Scale value;
    memcpy(&value, words, sizeof value);
    return value;
  }

  template <class T>
  static INLINE T real_part(T x) {
    if constexpr (is_complex<T>) x.imag = 0;
    return x;
  }
};

// Products are combined by OR, so that no count of them can wrap to false.
struct BooleanArithmetic : PlainArithmetic {
  template <class>
  using Integer = uint8;

  template <class T>
  static INLINE T add(T x, T y) {
    return x | y;
  }

  template <class T>
  static INLINE void multiply_add(T& sum, T x, T y) {
    sum |= x & y;
  }
};

// Elements keep their true values, sums are exact, and the modulus is taken at the end.
struct ModularArithmetic : PlainArithmetic {
  template <class T>
  using Factor = conditional_t<(sizeof(T) < 4), int32, T>;
  template <class T>
  using Integer = conditional_t<is_integer<T>, T, int64>;

  // An integer alpha and beta leave their second words free to carry the modulus.
  static INLINE Modulus modulus(const Call& call) {
    return {call.alpha[1], bit_cast<double>(call.beta[1])};
  }

  template <class X, class Y>
  static INLINE void multiply_add(Wide& sum, X x, Y y) {
    sum.add_product(x, y);
  }

  // An int64 sum comes from tensor cores, and is a residue already.
  template <class T>
  static INLINE Out finish(const Call& call, T sum, Out old) {
    const Modulus m = modulus(call);
    int64 value;
    if constexpr (is_same<T, Wide>) value = m.reduce(sum);
    else value = sum;
    if constexpr (HAS_ALPHA) value = m.multiply(value, call.alpha[0]);
    if constexpr (HAS_BETA) value = m.fold(value, 1, m.multiply(m.reduce(old), call.beta[0]));
    return convert<Out>(m.least(value));
  }
};

using Arithmetic =
    conditional_t<MODULAR, ModularArithmetic,
                  conditional_t<is_same<Result, boolean>, BooleanArithmetic, PlainArithmetic>>;

template <class T>
using Factor = Arithmetic::Factor<T>;

template <bool CONJUGATED = false, class T>
INLINE Factor<T> to_factor(T element) {
  auto factor = conjugate_if<CONJUGATED>(convert<Factor<T>>(convert<Result>(element)));
  // Where NVRTC sees bytes multiplied, it makes dp2a and dp4a of its own, and gets some wrong.
  if constexpr (sizeof(T) == 1 && is_integer<Result> && sizeof factor == 4) asm("" : "+r"(factor));
  return factor;
}

// acc += x @ y. Bytes go four at a time, by dp4a, and any of those past `left` count as zero.
template <int DEPTH, class X, class Y, class Sum, int ROWS, int COLS>
INLINE void multiply_register_tiles(Sum (&acc)[ROWS][COLS], const X& x, const Y& y,
                                    int left = DEPTH) {
  UNROLL
  for (int k = 0; k < DEPTH; k += USE_DP4A ? 4 : 1) {
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      UNROLL
      for (int j = 0; j < COLS; ++j) {
        if constexpr (USE_DP4A) {
          const uint32 kept = ~0u >> 8 * larger(0, k + 4 - left);
          acc[i][j] = dp4a<is_signed<A>, is_signed<B>>(x.four_bytes(i, k),
                                                       y.four_bytes(j, k) & kept, acc[i][j]);
        } else {
          Arithmetic::multiply_add(acc[i][j], to_factor<A_CONJUGATED>(x.at(i, k)),
                                   to_factor<B_CONJUGATED>(y.at(j, k)));
        }
      }
    }
  }
}
