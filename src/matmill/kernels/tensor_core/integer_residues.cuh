// The scheme for wide 64-bit integers: 18 int8 products of residues, where limbs take up to 36.
//
// Where the survey shows that limbs are the cheaper way, the first round takes it.
#include "limbs.cuh"
#include "residues.cuh"

struct IntegerResidueScheme : LimbScheme {
  static INLINE bool are_cheaper(const Surveys& seen) {
    const int a = planes_needed<A>(seen.a), b = planes_needed<B>(seen.b);
    const int beyond = larger(0, a + b - 9);  // Weights too high to reach the result.
    return a * b - beyond * (beyond + 1) / 2 > MOST_LIMB_PRODUCTS;
  }

  struct Cutter {
    const Packing& packing;

    template <class T>
    INLINE int64 prepare(T element, bool, int64) const {
      return convert<int64>(element);
    }
    INLINE Packed cut(int64 value, int plane, SignedPart) const {
      const int64 parts[1] = {value};
      return convert<Packed>(residue_of(parts, packing.moduli[packing.round * EACH_ROUND + plane]));
    }
  };

  Stash stash;
  bool by_residues, usable, finishes;

  INLINE IntegerResidueScheme(const Call& call, const Problem& p, const Packing& packing,
                              int accumulators, int threads)
      : LimbScheme(call, p, packing, accumulators, threads), stash(call, packing, threads) {
    by_residues = are_cheaper(Surveys(call, packing));
    usable = by_residues || packing.round == 0;
    finishes = !by_residues || stash.is_last_round();
  }

  template <class Loop>
  INLINE void multiply(Loop& loop, const WorkTile& work) {
    if (!by_residues) return LimbScheme::multiply(loop, work);
    constexpr int WORDS = Loop::ACCUMULATORS / 4;
    stash.fill(loop, work);
    NO_UNROLL
    for (int word = 0; finishes && word < WORDS; word += 2) {
      Rebuilt<2> results[8][1] = {};
      stash.rebuild<WORDS>(results, word);
      UNROLL
      for (int i = 0; i < 8; ++i)
        totals[(4 * word + i) * stride] = results[i][0].finish(stash.packing);
    }
    flushed = true;
  }
};
