// The number formats: how each type is cut into planes of values that tensor cores can multiply.
//
// A format says how an element is cut, which pairs of planes are multiplied and in what order, and
// which values are outliers. Kernels find the outliers by a survey of the values that they load.
// The packed main loops (scheme.cuh) and fused.cu (words.cuh) both take all of that from here.
#include "../arithmetic.cuh"

// An integer is its bytes, or limbs: x = Σ x[i]·256^i, with only the top limb signed. So a product
// of matrices is Σ (A[i] @ B[j])·256^(i+j), and i + j is called the weight of a pair.
template <class T>
struct Limbs {
  // Where a residue is narrower, packing reduces each element first, to one near zero.
  static constexpr bool IS_REDUCED =
      MODULAR && is_integer<T> && larger(MODULUS_BYTES, 1) < sizeof(T);
  using Whole = conditional_t<is_same<T, boolean>, uint8, Arithmetic::Integer<T>>;
  using Value = conditional_t<IS_REDUCED, Signed<sizeof(T)>, Whole>;
  static constexpr int PLANES = IS_REDUCED ? larger(MODULUS_BYTES, 1) : sizeof(Value);

  static INLINE uint8 cut(T element, int plane) { return value(element) >> 8 * plane; }

  // The same for four elements, into one word. They must be as wide as a Value.
  static INLINE uint32 cut_word(const T (&elements)[4], int plane) {
    const auto holder = [&](int i) -> uint32 {
      if constexpr (sizeof(T) == 8) return elements[i] >> plane / 4 * 32;
      else return bit_cast<Unsigned<sizeof(T)>>(elements[i]);
    };
    return gather_bytes({holder(0), holder(1), holder(2), holder(3)}, plane % 4);
  }

  // The limbs that hold a set of values. By default, every value of the type.
  struct Width {
    int limbs = PLANES;
    bool top_is_signed = is_signed<Value>;

    constexpr INLINE bool is_signed_plane(int plane) const {
      return top_is_signed && (PLANES == 1 || plane == limbs - 1);
    }
  };

  // The bits that differ from the sign, and the sign on top. The OR of these bounds a set.
  static INLINE uint64 survey(T element) {
    const auto x = value(element);
    if (is_same<Value, uint64> && int64(x) < 0) return ~0ull;  // It needs every limb.
    return uint64(Value(x < 0 ? ~x : x)) | uint64(x < 0) << 63;
  }

  static INLINE int planes_needed(uint64 survey) {
    if constexpr (PLANES == 1) return 1;
    const int bits = 64 - __clzll(survey << 1 | 1) - 1 + (survey >> 63);
    return larger(1, ceil_div(bits, 8));
  }

  // At full width the type decides the sign, so a survey may stop at the first wide value.
  static INLINE Width width(uint64 survey) {
    const int limbs = planes_needed(survey);
    return {limbs, limbs == PLANES ? is_signed<Value> : bool(survey >> 63)};
  }

  // A quicker survey, for a main loop. An outlier is a value that one signed limb cannot hold.
  struct OutlierCheck {
    conditional_t<sizeof(T) == 8, uint64, uint32> bits = 0;
    template <class U>
    INLINE void see(U element) {
      bits |= convert<decltype(bits)>(element) + 128;
    }
    INLINE bool has_outlier() const { return bits > 255; }
  };

 private:
  static INLINE Value value(T element) { return convert<Value>(convert<Result>(element)); }
};

// The pairs of limbs that are multiplied. Weights go from the highest down, as Horner's rule needs.
// Within a weight, A's limb i goes from `first` to `last`, and meets B's limb `weight - i`.
struct LimbPairs {
  int a_limbs, b_limbs;

  // Weights above `limit` do not reach the result.
  constexpr INLINE int top_weight(int limit) const { return smaller(a_limbs + b_limbs - 2, limit); }
  constexpr INLINE int first(int weight) const { return larger(0, weight - b_limbs + 1); }
  constexpr INLINE int last(int weight) const { return smaller(a_limbs - 1, weight); }
};

// A float format multiplies its SMALL_PAIRS first, and then the leading pair, of both planes 0.
struct PlanePair {
  int a, b;
};

// A half or a double is its own only plane.
template <class T>
struct WholeFloat {
  using Piece = T;
  static constexpr int PLANES = 1, SMALL_PAIRS = 0;
  static constexpr bool HAS_OUTLIERS = false;
  static constexpr int LIFT = 0;
  struct OutlierCheck {};

  template <class Real>
  static INLINE Piece cut(Real x, int) {
    return convert<Piece>(x);
  }
};

// A float32 is rounded to TF32. Tensor cores would truncate it, which doubles the error and adds
// a bias.
struct Tf32 : WholeFloat<float32> {
  static INLINE float cut(float x, int) {
    const uint32 bits = __float_as_uint(x);
    if (x != x) return __uint_as_float(0x7fc00000);
    return (bits & 0x7fffffff) >= 0x7f7ff000 ? x : __uint_as_float((bits + 0x1000) & ~0x1fff);
  }
};

// A float32 is exactly the sum of three bfloat16 pieces: high, middle and low. Six of their nine
// products hold all that float32 can see.
struct Bfloat16x3 {
  using Piece = bfloat16;
  static constexpr int PLANES = 3, SMALL_PAIRS = 5;
  static constexpr bool HAS_OUTLIERS = true;
  // Packing multiplies by 2^LIFT first. No piece then underflows, nor any product that matters.
  static constexpr int LIFT = 24;

  static INLINE Piece cut(float x, int plane) {
    UNROLL
    for (int i = 0; i < plane; ++i) x -= convert<float>(convert<Piece>(x));
    return convert<Piece>(x);
  }

  // The same for two numbers, into one word.
  static INLINE uint32 cut_word(float low, float high, int plane) {
    UNROLL
    for (int i = 0; i < plane; ++i) {
      const uint32 taken = bfloat16x2_from(low, high);
      low -= __uint_as_float(taken << 16), high -= __uint_as_float(taken & 0xffff0000);
    }
    return bfloat16x2_from(low, high);
  }

  // low·high, middle·high, middle·middle, high·middle, high·low. Each keeps one plane of the pair
  // before it, which is still in the cache.
  static constexpr INLINE PlanePair small_pair(int i) { return {2 - ((i + 1) >> 1), i >> 1}; }

  // Bit b is set by a nonzero number whose biased exponent is from 4b to 4b + 3.
  static INLINE uint64 survey(float x) {
    const uint32 magnitude = __float_as_uint(x) << 1;
    return uint64(magnitude != 0) << (magnitude >> 26);
  }

  static INLINE int highest_exponent(uint64 survey) { return 4 * (63 - __clzll(survey)) + 3 - 127; }

  // A quicker survey, for a main loop. It allows one fixed range, in which every piece and every
  // sum of the 16 products that one mma instruction adds is normal. Inf and NaN lie outside it.
  struct OutlierCheck {
    static constexpr int LEAST = -50, MOST = 59;
    uint32 least = ~0u, most = 0;

    template <class T>
    INLINE void see(T element) {
      UNROLL
      for (int i = 0; i < parts_of<T>; ++i) {
        const uint32 magnitude = __float_as_uint(part_of(element, i)) << 1;
        least = smaller(least, magnitude - 1), most = larger(most, magnitude);  // Zero wraps.
      }
    }
    INLINE bool has_outlier() const {
      return least < uint32(127 + LEAST) << 24 || most >= uint32(128 + MOST) << 24;
    }
  };
};

// Each part of a complex number (0 is real, 1 imaginary) is cut by the format of its real type.
struct SignedPart {
  int index;
  bool negated;
};

// What multiplies one part of A, towards one part of the result: [[re, im], [-im, re]] of B.
// Conjugating either operand changes only these signs.
constexpr INLINE SignedPart part_of_b(int a_part, int result_part) {
  const int b_part = a_part ^ result_part;
  const bool is_flipped = (a_part && A_CONJUGATED) != (b_part && B_CONJUGATED);
  return {b_part, (a_part > result_part) != is_flipped};
}
