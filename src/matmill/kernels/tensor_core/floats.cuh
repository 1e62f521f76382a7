// The scheme for floats, in any float format of formats.cuh.
//
// A complex product is a real one of twice the depth and width: A keeps its two parts side by side,
// and each column of B becomes two, one for each part of the result.
//
// Tensor cores truncate when they add, which drifts over a long sum. So where the result is
// PROMOTED, each step of the leading product is summed apart and added on CUDA cores.
#include "planes.cuh"

template <class Format>
struct FloatScheme {
  template <class>
  static constexpr int PLANES = Format::PLANES;

  template <class T>
  static INLINE Packed cut(T element, int plane, SignedPart part) {
    const auto whole = convert<Result>(element);
    if constexpr (PARTS == 1) return Format::cut(whole, plane);  // cuBLAS takes complex ones so.
    else {
      const auto x = part_of(whole, part.index);
      return Format::cut(part.negated ? -x : x, plane);
    }
  }

  template <class T>
  static INLINE uint64 survey(T element) {
    uint64 bits = 0;
    if constexpr (Format::HAS_OUTLIERS) {
      UNROLL
      for (int part = 0; part < PARTS; ++part)
        bits |= Format::survey(part_of(convert<Result>(element), part));
    }
    return bits;
  }

  template <class>
  static INLINE int planes_needed(uint64) {
    return Format::PLANES;
  }

  bool usable = true;  // If the operands hold an outlier, fallback.cu does the work.
  static constexpr bool finishes = true;

  INLINE FloatScheme(const Call& call, const Problem& p, const Packing& packing, int, int) {
    if constexpr (Format::HAS_OUTLIERS) {
      const Surveys seen(call, packing);
      usable = Format::has_no_outlier(Format::exponents(seen.a), Format::exponents(seen.b),
                                      64 - __clzll(p.k * PARTS));
    }
  }

  template <class Loop>
  INLINE void multiply(Loop& loop, const WorkTile& work) const {
    const int first = work.first, last = work.last;
    if constexpr (Format::SMALL_PAIRS > 0) {
      NO_UNROLL
      for (int i = 0; i < Format::SMALL_PAIRS; ++i) {
        const PlanePair pair = Format::small_pair(i);
        loop.template run<Packed, Packed>(pair.a, pair.b, first, last);
      }
    }
    if constexpr (PROMOTED) loop.template run_promoted<Packed>(first, last);
    else loop.template run<Packed, Packed>(0, 0, first, last);
  }

  template <class Loop>
  INLINE Accumulator sum(const Loop& loop, int i) const {
    if constexpr (PARTS == 1) return convert<Accumulator>(__uint_as_float(loop.acc[i]));
    else
      return convert<Accumulator>(
          complex64{__uint_as_float(loop.acc[i]), __uint_as_float(loop.acc[i + 1])});
  }
};
