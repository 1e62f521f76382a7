// The scheme for exact integers, as limbs (formats.cuh) on int8 tensor cores.
//
// Packing surveys the values, and limbs that none of them needs are never multiplied. Between one
// weight and the next, the 32-bit accumulators are either shifted left by 8, or flushed to 64-bit
// totals in the scratch.
#include "planes.cuh"

// How the weights are joined where the result wraps. Shifting alone gives a result of up to 32
// bits, or the top half of a 64-bit one. The four low weights of a 64-bit result must not wrap.
struct WrappingWeights {
  static constexpr int HIGHEST = sizeof(Result) - 1;         // That reaches the result.
  static constexpr int EXACT = sizeof(Result) == 8 ? 4 : 0;  // How many low ones must not wrap.

  INLINE WrappingWeights(const Call&) {}
  INLINE void before_batch() {}
  INLINE void after_flush(bool) {}
  INLINE uint64 join(uint64 total, int32 sum, int weight) const {
    return total + (uint64(int64(sum)) << 8 * weight);
  }
};

// With a modulus no weight may wrap, and the totals are residues, built up by Horner's rule.
struct ModularWeights {
  static constexpr int HIGHEST = 14, EXACT = HIGHEST + 1;
  Modulus modulus;
  int owed = 1;  // What the totals are still to be multiplied by.

  INLINE ModularWeights(const Call& call) : modulus(ModularArithmetic::modulus(call)) {}
  INLINE void before_batch() { __syncwarp(); }  // Else batches overlap, and registers spill.
  INLINE void after_flush(bool ends_weight) { owed = ends_weight ? 256 : 1; }
  INLINE uint64 join(uint64 total, int32 sum, int) const { return modulus.fold(total, owed, sum); }
};

struct LimbScheme : PlainScheme {
  using Weights = conditional_t<MODULAR, ModularWeights, WrappingWeights>;
  static constexpr bool HAS_TOTALS = Weights::EXACT > 0,
                        ALL_EXACT = Weights::EXACT > Weights::HIGHEST;
  // The steps that an accumulator holds exactly: 255² · 128 · 256 < 2^31.
  static constexpr int EXACT_STEPS = 256;

  template <class T>
  static constexpr int PLANES = Limbs<T>::PLANES;

  struct PlaneCutter {
    const Call& call;

    template <class T>
    INLINE T prepare(T element, bool, int64) const {
      if constexpr (!Limbs<T>::IS_REDUCED) return element;
      else return ModularArithmetic::modulus(call).centred(element);
    }
  };

  template <class T>
  static INLINE uint8 cut(T element, int plane, SignedPart) {
    return Limbs<T>::cut(element, plane);
  }

  template <class T>
  static INLINE uint64 survey(T element) {
    return Limbs<T>::survey(element);
  }

  template <class T>
  static INLINE int planes_needed(uint64 survey) {
    return Limbs<T>::planes_needed(survey);
  }

  Limbs<A>::Width a;
  Limbs<B>::Width b;
  uint64* totals;  // This thread's, `stride` apart.
  int stride;
  bool flushed = false;
  Weights weights;

  INLINE LimbScheme(const Call& call, const Problem&, const Packing& packing, int accumulators,
                    int threads)
      : stride(threads), weights(call) {
    const Surveys surveys(call, packing);
    a = Limbs<A>::width(surveys.a), b = Limbs<B>::width(surveys.b);
    totals = reinterpret_cast<uint64*>(call.scratch + packing.totals);
    totals += blockIdx.x * accumulators * threads + threadIdx.x;
  }

  // Multiplies one tile into the loop's accumulators, which begin at zero.
  template <class Loop>
  INLINE void multiply(Loop& loop, const WorkTile& work) {
    const int first = work.first, last = work.last;
    flushed = false;
    const LimbPairs pairs{a.limbs, b.limbs};
    NO_UNROLL
    for (int weight = pairs.top_weight(Weights::HIGHEST); weight >= 0; --weight) {
      const bool exact = ALL_EXACT || (HAS_TOTALS && weight < Weights::EXACT);
      int i = pairs.first(weight), step = first;
      const int last_i = pairs.last(weight);
      NO_UNROLL
      while (i <= last_i) {
        // As many of this weight's steps as the accumulator holds.
        NO_UNROLL
        for (int room = EXACT_STEPS; room > 0 && i <= last_i;) {
          const int end = exact ? smaller(last, step + room) : last;
          run(loop, i, weight - i, step, end);
          room -= exact ? end - step : 0;
          if ((step = end) == last) step = first, ++i;
        }
        if (weight == 0 && i > last_i) return;
        if (ALL_EXACT || (HAS_TOTALS && weight <= Weights::EXACT)) flush(loop, weight);
        else shift(loop);
        weights.after_flush(i > last_i);
      }
    }
  }

  template <class Loop>
  INLINE Accumulator sum(const Loop& loop, int i) const {
    if constexpr (!HAS_TOTALS) return convert<Accumulator>(loop.acc[i]);
    else
      return convert<Accumulator>(weights.join(flushed ? totals[i * stride] : 0, loop.acc[i], 0));
  }

 private:
  template <class Loop>
  INLINE void run(Loop& loop, int i, int j, int first, int last) const {
    const bool a_signed = a.is_signed_plane(i), b_signed = b.is_signed_plane(j);
    if (a_signed && b_signed) loop.template run<int8, int8>(i, j, first, last);
    else if (a_signed) loop.template run<int8, uint8>(i, j, first, last);
    else if (b_signed) loop.template run<uint8, int8>(i, j, first, last);
    else loop.template run<uint8, uint8>(i, j, first, last);
  }

  template <class Loop>
  INLINE void shift(Loop& loop) const {
    UNROLL
    for (int i = 0; i < Loop::ACCUMULATORS; ++i) loop.acc[i] <<= 8;
  }

  template <class Loop>
  INLINE void flush(Loop& loop, int weight) {
    constexpr int IN_FLIGHT = 16;
    UNROLL
    for (int first = 0; first < Loop::ACCUMULATORS; first += IN_FLIGHT) {
      weights.before_batch();
      uint64 old[IN_FLIGHT];
      UNROLL
      for (int i = 0; i < IN_FLIGHT; ++i) old[i] = flushed ? totals[(first + i) * stride] : 0;
      UNROLL
      for (int i = 0; i < IN_FLIGHT; ++i) {
        uint32& sum = loop.acc[first + i];
        totals[(first + i) * stride] = weights.join(old[i], sum, weight);
        sum = 0;
      }
    }
    flushed = true;
  }
};
