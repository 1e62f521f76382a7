// Each type as mma.sync takes it, for fused.cu: PLANES planes of words, with PER_WORD neighbours
// along K in each word. One instruction multiplies 16 lines by 8 lines, 8 words deep.
//
// Where a type is SURVEYED, each step of K is multiplied in one of two ways, by whether a block
// saw an `outlier` in it.
#include "../cuda/problem.cuh"

// Integers are their bytes, as in limbs.cuh.
template <class Sum>
struct LimbWords {
  using Word = uint32;
  static constexpr int PER_WORD = 4, PLANES = sizeof(A);
  static constexpr bool SURVEYED = PLANES >= 4, OUTLIERS_STAY_WHOLE = false;
  static constexpr int USUAL_PLANES = SURVEYED ? 1 : PLANES;

  // Most integers are small: without an outlier, the lowest plane holds them, as signed bytes.
  struct Survey {
    Either<sizeof(A) == 8, uint64, uint32> bits = 0;
    template <class T>
    INLINE void see(T element) {
      bits |= convert<decltype(bits)>(element) + 128;
    }
    INLINE bool outlier() const { return bits > 255; }
  };

  template <class T>
  static INLINE Word cut(const T (&elements)[PER_WORD], int plane) {
    const auto holder = [&](int i) -> uint32 {
      if constexpr (sizeof(T) == 8) return elements[i] >> plane / 4 * 32;
      else return same_bytes<Unsigned<sizeof(T)>>(elements[i]);
    };
    return gather_bytes({holder(0), holder(1), holder(2), holder(3)}, plane % 4);
  }

  template <class X, class Y>
  static INLINE void multiply_usual(Sum (&sums)[4], const X& x, const Y& y) {
    if constexpr (!SURVEYED) multiply_any(sums, x, y);
    else if constexpr (sizeof(Sum) == 4) mma_bytes<true, true>(sums, x[0], y[0][0], y[0][1]);
    else {
      uint32 fresh[4] = {};
      mma_bytes<true, true>(fresh, x[0], y[0][0], y[0][1]);
      UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += int32(fresh[i]);
    }
  }

  // Over 32 elements of K, two neighbouring weights below the fifth cannot wrap 32 bits.
  template <class X, class Y>
  static INLINE void multiply_any(Sum (&sums)[4], const X& x, const Y& y) {
    if constexpr (sizeof(Sum) == 8) {
      add_weights<7, 4>(sums, x, y), add_weights<3, 2>(sums, x, y), add_weights<1, 0>(sums, x, y);
    } else {
      if constexpr (PLANES > 1)
        add_weights<smaller<int>(2 * PLANES - 2, sizeof(Result) - 1), 1>(sums, x, y);
      add_pairs<0>(sums, x, y);
    }
  }

 private:
  template <class T, int PLANE>
  static constexpr bool IS_SIGNED = is_signed<T> && PLANE == PLANES - 1 && PLANES < sizeof(Result);

  template <int WEIGHT, int I = larger(0, WEIGHT - PLANES + 1), class X, class Y>
  static INLINE void add_pairs(uint32* sums, const X& x, const Y& y) {
    constexpr int J = WEIGHT - I;
    mma_bytes<IS_SIGNED<A, I>, IS_SIGNED<B, J>>(sums, x[I], y[J][0], y[J][1]);
    if constexpr (J > 0 && I + 1 < PLANES) add_pairs<WEIGHT, I + 1>(sums, x, y);
  }

  // By Horner's rule, in one wrapping accumulator.
  template <int HIGH, int LOW, class X, class Y>
  static INLINE void add_weights(Sum (&sums)[4], const X& x, const Y& y,
                                 Vector<uint32, 4> fresh = {}) {
    add_pairs<HIGH>(fresh.words, x, y);
    UNROLL
    for (int i = 0; i < 4; ++i)
      if (HIGH > LOW) fresh.words[i] <<= 8;
      else sums[i] += Sum(fresh[i]) << 8 * LOW;
    if constexpr (HIGH > LOW) add_weights<HIGH - 1, LOW>(sums, x, y, fresh);
  }
};

// A half or a double is its own plane, and a float32 is three bfloat16 pieces, as in floats.cuh.
// A complex number has the planes of its real part, then those of its imaginary part.
// Against drift, each product may be summed FROM_ZERO, and added on ordinary cores.
template <class A>
struct FloatWords {
  static constexpr int PARTS = is_complex<A> ? 2 : 1, REAL_BYTES = sizeof(A) / PARTS;
  static constexpr int PIECES = REAL_BYTES == 4 ? 3 : 1, PLANES = PIECES * PARTS,
                       USUAL_PLANES = PLANES;
  static constexpr int PER_WORD = REAL_BYTES == 8 ? 1 : 2;
  static constexpr bool SURVEYED = PIECES > 1, OUTLIERS_STAY_WHOLE = SURVEYED;
  using Word = Either<REAL_BYTES == 8, double, uint32>;
  using Real = Either<REAL_BYTES == 8, double, float>;

  // From 2^-50 to 2^60, no piece, and no product that matters, leaves the normal range.
  struct Survey {
    uint32 least = ~0u, most = 0;
    INLINE void see(A element) {
      UNROLL
      for (int i = 0; i < PARTS; ++i) {
        const uint32 magnitude = __float_as_uint(part(element, i)) << 1;
        least = smaller(least, magnitude - 1), most = larger(most, magnitude);  // Zero wraps.
      }
    }
    INLINE bool outlier() const { return least < (127u - 50) << 24 || most >= (127u + 60) << 24; }
  };

  template <class T>
  static INLINE Word cut(const T (&elements)[PER_WORD], int plane) {
    if constexpr (REAL_BYTES == 8) return part(elements[0], plane);
    else if constexpr (REAL_BYTES == 2)
      return __byte_perm(elements[0].bits, elements[1].bits, 0x5410);
    else {
      float low = part(elements[0], plane / PIECES), high = part(elements[1], plane / PIECES);
      UNROLL
      for (int i = 0; i < plane % PIECES; ++i) {
        const uint32 taken = bfloat_pair(low, high);
        low -= __uint_as_float(taken << 16), high -= __uint_as_float(taken & 0xffff0000);
      }
      return bfloat_pair(low, high);
    }
  }

  template <class X, class Y, class T>
  static INLINE void multiply_usual(T (&sums)[4], const X& x, const Y& y) {
    if constexpr (PARTS == 1) add_product(sums, x, y, false);
    else {
      Real real[4], imag[4];
      UNROLL
      for (int i = 0; i < 4; ++i) real[i] = sums[i].real, imag[i] = sums[i].imag;
      add_product(real, x, y, false), add_product(imag, x, y + PIECES, false);
      add_product(real, x + PIECES, y + PIECES, true), add_product(imag, x + PIECES, y, false);
      UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = {real[i], imag[i]};
    }
  }

 private:
  template <class T>
  static INLINE Real part(T element, int which) {
    if constexpr (PARTS == 1) return convert<Real>(element);
    else return which ? element.imag : element.real;
  }

  template <class X, class Y>
  static INLINE void add_product(Real (&sums)[4], const X* x, const Y* y, bool negated) {
    Real fresh[4] = {};
    Real(&into)[4] = FROM_ZERO ? fresh : sums;
    if constexpr (REAL_BYTES == 8) {
      mma_doubles(into, x[0], {negated ? -y[0][0] : y[0][0], negated ? -y[0][1] : y[0][1]});
    } else {
      UNROLL
      for (int i = 0; i < (PIECES == 3 ? 5 : 0); ++i)  // The five small products come first.
        mma_halves<true>(into, x[2 - (i + 1) / 2], y[i / 2]);
      mma_halves<!same<A, float16>>(into, x[0], y[0]);
    }
    UNROLL
    for (int i = 0; FROM_ZERO && i < 4; ++i)
      sums[i] += negated && REAL_BYTES < 8 ? -fresh[i] : fresh[i];
  }
};

using Words = Either<is_integer<Sum>, LimbWords<Sum>, FloatWords<A>>;
using Word = Words::Word;
