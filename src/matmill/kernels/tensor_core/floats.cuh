// The scheme for floats, in any float format of formats.cuh.
//
// A complex product is a real one of twice the depth and width: A keeps its two parts side by side,
// and each column of B becomes two, one for each part of the result.
//
// Tensor cores truncate when they add, which drifts over a long sum. So where the result is
// PROMOTED, each step of the leading product is summed apart and added on CUDA cores.
#include "planes.cuh"

template <class Format>
struct FloatScheme : PlainScheme {
  static constexpr bool HAS_OUTLIERS = Format::HAS_OUTLIERS;
  static constexpr float LIFT = 1 << Format::LIFT;
  template <class>
  static constexpr int PLANES = Format::PLANES;

  template <class T>
  static INLINE Packed cut(T element, int plane, SignedPart part) {
    const auto whole = convert<Result>(element);
    if constexpr (PARTS == 1 && !HAS_OUTLIERS)
      return Format::cut(whole, plane);  // cuBLAS takes complex ones so.
    else {
      const auto x = part_of(whole, part.index) * LIFT;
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

  // An outlier is Inf, NaN, or so large that a piece or a sum might overflow.
  static INLINE int highest_exponent(uint64 survey) { return Format::highest_exponent(survey); }

  // The highest exponent that one operand may have, beside the other's that are no outliers.
  static INLINE int share(uint64 own, uint64 other, const Problem& p) {
    const int both = 127 - 3 - 2 * Format::LIFT - (64 - __clzll(p.k * PARTS)), half = both / 2;
    const int ours = highest_exponent(own), theirs = highest_exponent(other);
    const int left = theirs <= half ? both - theirs : smaller(ours, half);
    return smaller(left, 126 - Format::LIFT);
  }

  static INLINE bool has_no_outlier(const Surveys& seen, const Problem& p) {
    return highest_exponent(seen.a) <= share(seen.a, seen.b, p) &&
           highest_exponent(seen.b) <= share(seen.b, seen.a, p);
  }

  const Call& call;
  const Problem& p;
  const Refusals &earlier, &refusals;
  bool usable = true, has_refusals = false;

  INLINE FloatScheme(const Call& call, const Problem& p, const Packing& packing, int, int)
      : call(call), p(p), earlier(packing.earlier), refusals(packing.refusals) {
    if constexpr (HAS_OUTLIERS) {
      if (!(usable = earlier.has_any(call))) return;
      has_refusals = !has_no_outlier(Surveys(call, packing), p);
      // A small product has had no second pass, and is refused whole.
      usable = !has_refusals || refusals.col_stride;
      if (!usable && blockIdx.x + threadIdx.x == 0) refusals.add(call, 0, 0, 0);
    }
  }

  INLINE bool refuses(int matrix, int row, int col) const {
    return HAS_OUTLIERS && (!earlier.has(call, p, matrix, row, col / PARTS) ||
                            (has_refusals && refusals.has(call, p, matrix, row, col / PARTS)));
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
    const auto part = [&](int j) { return __uint_as_float(loop.acc[i + j]) * (1 / (LIFT * LIFT)); };
    if constexpr (PARTS == 1) return convert<Accumulator>(part(0));
    else return convert<Accumulator>(complex64{part(0), part(1)});
  }
};
