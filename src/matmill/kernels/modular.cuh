// Exact sums, and their remainders modulo any m below 2^64.
#include "types.cuh"

using uint128 = unsigned __int128;

// Holds any sum of products of 64-bit integers, in two's complement.
struct alignas(16) Wide {
  uint128 low;
  int64 high, unused;

  template <class X, class Y>
  INLINE void add_product(X x, Y y) {
    constexpr bool NARROW = sizeof(X) + sizeof(Y) <= 8, SIGNED = is_signed<X> || is_signed<Y>;
    using Product = conditional_t<NARROW, conditional_t<SIGNED, int64, uint64>,
                                  conditional_t<SIGNED, __int128, uint128>>;
    const Product product = Product(x) * y;
    low += product;
    high += int(low < uint128(product)) - int(SIGNED && product < Product(0));
  }
};

INLINE Wide operator+(Wide x, Wide y) {
  const uint128 low = x.low + y.low;
  return {low, x.high + y.high + (low < x.low)};
}

INLINE Wide shuffle_xor(Wide x, int mask) {
  const uint64 low = shuffle_xor(uint64(x.low), mask),
               middle = shuffle_xor(uint64(x.low >> 64), mask);
  return {uint128(middle) << 64 | low, shuffle_xor(x.high, mask)};
}

// Residues are kept near zero, within about m/2 either way, until the end.
template <bool IS_WIDE>
struct AnyModulus {
  uint64 m;
  double reciprocal;

  // x·y + z, for a residue x, y up to 2^32, and z a residue or below 2^50. The quotient is small
  // enough for floats to find it, and the remainder is then right although both terms wrap.
  INLINE int64 fold(int64 x, uint64 y, int64 z) const {
    const double ratio = (double(x) * double(y) + double(z)) * reciprocal;
    const int64 quotient = llrint(ratio), rest = uint64(x) * y + uint64(z) - quotient * m;
    if constexpr (!IS_WIDE) return rest;
    // Just past m/2 it may have wrapped. The ratio still knows its sign.
    const double fraction = ratio - double(quotient);
    return fraction > 0.25 && rest < 0 ? rest - m : fraction < -0.25 && rest >= 0 ? rest + m : rest;
  }

  // x·2^64 + word.
  INLINE int64 append(int64 x, uint64 word) const {
    return fold(fold(x, 1ull << 32, word >> 32), 1ull << 32, uint32(word));
  }

  INLINE int64 reduce(Wide x) const {
    return append(append(fold(0, 0, x.high), x.low >> 64), x.low);
  }

  template <class T>
  INLINE int64 reduce(T x) const {
    return append(is_signed<T> && convert<int64>(x) < 0 ? -1 : 0, convert<uint64>(x));
  }

  INLINE int64 multiply(int64 x, uint64 y) const {
    return fold(fold(x, y >> 32, 0), 1ull << 32, fold(x, uint32(y), 0));
  }

  INLINE uint64 least(int64 x) const { return x < 0 ? x + m : x; }

  // From -m/2 to just below m/2, for an m that is narrower than T. It needs no float64 unit.
  template <class T>
  INLINE T centred(T x) const {
    using Word = conditional_t<sizeof(T) == 8, uint64, uint32>;
    const Word modulus = m, size = x < 0 ? 0 - Word(x) : Word(x), inverse = ~Word(0) / modulus;
    Word rest =
        size - modulus * (sizeof(T) == 8 ? __umul64hi(size, inverse) : __umulhi(size, inverse));
    rest = smaller(rest, rest - modulus);
    if (x < 0 && rest) rest = modulus - rest;
    return rest >= modulus - modulus / 2 ? rest - modulus : rest;
  }
};
