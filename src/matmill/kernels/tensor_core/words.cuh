// Applies a number format (formats.cuh) to mma.sync, for fused.cu.
//
// An operand is PLANES planes of words, with PER_WORD neighbours along K in each word. One
// instruction multiplies 16 lines by 8 lines, 8 words deep. Where a type is SURVEYED, each step of
// K is multiplied in one of two ways, by whether the block saw an outlier in it.
#include "formats.cuh"

// Most integers are small: without an outlier, only the lowest plane is multiplied.
template <class Accumulator>
struct LimbWords {
  using Word = uint32;
  using OutlierCheck = Limbs<A>::OutlierCheck;
  static constexpr int PER_WORD = 4, PLANES = Limbs<A>::PLANES;
  static constexpr bool SURVEYED = PLANES >= 4, OUTLIERS_STAY_WHOLE = false;
  static constexpr int USUAL_PLANES = SURVEYED ? 1 : PLANES;

  template <class T>
  static INLINE Word cut(const T (&elements)[PER_WORD], int plane) {
    return Limbs<T>::cut_word(elements, plane);
  }

  template <class X, class Y>
  static INLINE void multiply_usual(Accumulator (&acc)[4], const X& x, const Y& y) {
    if constexpr (!SURVEYED) multiply_all_planes(acc, x, y);
    else if constexpr (sizeof(Accumulator) == 4) mma_int8<true, true>(acc, x[0], y[0][0], y[0][1]);
    else {
      uint32 partial[4] = {};
      mma_int8<true, true>(partial, x[0], y[0][0], y[0][1]);
      UNROLL
      for (int i = 0; i < 4; ++i) acc[i] += int32(partial[i]);
    }
  }

  // Over 32 elements of K, two neighbouring weights below the fifth cannot wrap 32 bits.
  template <class X, class Y>
  static INLINE void multiply_all_planes(Accumulator (&acc)[4], const X& x, const Y& y) {
    if constexpr (sizeof(Accumulator) == 8) {
      add_weights<7, 4>(acc, x, y), add_weights<3, 2>(acc, x, y), add_weights<1, 0>(acc, x, y);
    } else {
      if constexpr (PLANES > 1) add_weights<PAIRS.top_weight(sizeof(Result) - 1), 1>(acc, x, y);
      add_pairs<0>(acc, x, y);
    }
  }

 private:
  static constexpr LimbPairs PAIRS{PLANES, PLANES};
  template <class T, int PLANE>
  static constexpr bool IS_SIGNED = typename Limbs<T>::Width{}.is_signed_plane(PLANE);

  template <int WEIGHT, int I = PAIRS.first(WEIGHT), class X, class Y>
  static INLINE void add_pairs(uint32* acc, const X& x, const Y& y) {
    constexpr int J = WEIGHT - I;
    mma_int8<IS_SIGNED<A, I>, IS_SIGNED<B, J>>(acc, x[I], y[J][0], y[J][1]);
    if constexpr (I < PAIRS.last(WEIGHT)) add_pairs<WEIGHT, I + 1>(acc, x, y);
  }

  // By Horner's rule, in one wrapping accumulator.
  template <int HIGH, int LOW, class X, class Y>
  static INLINE void add_weights(Accumulator (&acc)[4], const X& x, const Y& y,
                                 Vector<uint32, 4> partial = {}) {
    add_pairs<HIGH>(partial.words, x, y);
    UNROLL
    for (int i = 0; i < 4; ++i)
      if (HIGH > LOW) partial.words[i] <<= 8;
      else acc[i] += Accumulator(partial[i]) << 8 * LOW;
    if constexpr (HIGH > LOW) add_weights<HIGH - 1, LOW>(acc, x, y, partial);
  }
};

// A complex number has the planes of its real part, then those of its imaginary part.
// Against drift, each product may be summed PROMOTED, and added on CUDA cores.
template <class A>
struct FloatWords {
  static constexpr int PARTS = parts_of<A>, REAL_BYTES = sizeof(A) / PARTS;
  using Format = conditional_t<REAL_BYTES == 4, Bfloat16x3, WholeFloat<decltype(part_of(A{}, 0))>>;
  using Word = conditional_t<REAL_BYTES == 8, double, uint32>;
  using Real = conditional_t<REAL_BYTES == 8, double, float>;
  using OutlierCheck = typename Format::OutlierCheck;
  static constexpr int PIECES = Format::PLANES, PLANES = PIECES * PARTS, USUAL_PLANES = PLANES;
  static constexpr int PER_WORD = sizeof(Word) / sizeof(typename Format::Piece);
  static constexpr bool SURVEYED = Format::HAS_OUTLIERS, OUTLIERS_STAY_WHOLE = SURVEYED;

  template <class T>
  static INLINE Word cut(const T (&elements)[PER_WORD], int plane) {
    if constexpr (REAL_BYTES == 8) return part_of(elements[0], plane);
    else if constexpr (REAL_BYTES == 2)
      return __byte_perm(elements[0].bits, elements[1].bits, 0x5410);
    else
      return Format::cut_word(part_of(elements[0], plane / PIECES),
                              part_of(elements[1], plane / PIECES), plane % PIECES);
  }

  template <class X, class Y, class T>
  static INLINE void multiply_usual(T (&acc)[4], const X& x, const Y& y) {
    if constexpr (PARTS == 1) add_product(acc, x, y, false);
    else {
      Real parts[2][4];
      UNROLL
      for (int i = 0; i < 4; ++i) parts[0][i] = acc[i].real, parts[1][i] = acc[i].imag;
      const auto add_term = [&](int a_part, int result_part) {
        const SignedPart b_part = part_of_b(a_part, result_part);
        add_product(parts[result_part], x + a_part * PIECES, y + b_part.index * PIECES,
                    b_part.negated);
      };
      add_term(0, 0), add_term(0, 1), add_term(1, 0), add_term(1, 1);
      UNROLL
      for (int i = 0; i < 4; ++i) acc[i] = {parts[0][i], parts[1][i]};
    }
  }

 private:
  template <class X, class Y>
  static INLINE void add_product(Real (&acc)[4], const X* x, const Y* y, bool negated) {
    Real partial[4] = {};
    Real(&into)[4] = PROMOTED ? partial : acc;
    if constexpr (REAL_BYTES == 8) {
      mma_double(into, x[0], {negated ? -y[0][0] : y[0][0], negated ? -y[0][1] : y[0][1]});
    } else {
      constexpr bool BFLOAT = is_same<typename Format::Piece, bfloat16>;
      if constexpr (Format::SMALL_PAIRS > 0) {
        UNROLL
        for (int i = 0; i < Format::SMALL_PAIRS; ++i)
          mma_half<BFLOAT>(into, x[Format::small_pair(i).a], y[Format::small_pair(i).b]);
      }
      mma_half<BFLOAT>(into, x[0], y[0]);
    }
    UNROLL
    for (int i = 0; PROMOTED && i < 4; ++i)
      acc[i] += negated && REAL_BYTES < 8 ? -partial[i] : partial[i];
  }
};

using Words = conditional_t<is_integer<Accumulator>, LimbWords<Accumulator>, FloatWords<A>>;
using Word = Words::Word;
