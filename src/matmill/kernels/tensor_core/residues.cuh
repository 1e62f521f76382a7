// The scheme for wide 64-bit integers: 18 int8 products of residues, where limbs take up to 36.
//
// The product is taken modulo each of MODULI coprime numbers p up to 256, whose product P is over
// twice any result. By the Chinese remainder theorem the result is Σ y·(P/p) - round(Σ y/p)·P,
// where y is the residue divided by P/p modulo p. Packing A does that division.
//
// All the planes at once would not fit the scratch, so there are two rounds of half each.
// Where the survey shows that limbs are the cheaper way, the first round takes it.
#include "limbs.cuh"

struct ResidueScheme : LimbScheme {
  static constexpr int EACH_ROUND = larger(MODULI / 2, 1);

  static INLINE bool are_cheaper(const Surveys& seen) {
    const int a = planes_needed<A>(seen.a), b = planes_needed<B>(seen.b);
    const int beyond = larger(0, a + b - 9);  // Weights too high to reach the result.
    return a * b - beyond * (beyond + 1) / 2 > MOST_LIMB_PRODUCTS;
  }

  // For pack.cu. `side` is 0 for A and 1 for B.
  struct Cutter {
    const Packing& packing;
    int side;

    template <class T>
    INLINE Packed cut(T element, int plane, SignedPart) const {
      const SmallModulus& p = packing.moduli[packing.round * EACH_ROUND + plane];
      const uint64 bytes = convert<uint64>(element) ^ 1ull << 63, weights = p.weights[side];
      const uint32 low =
          dp4a<false, false>(uint32(bytes), uint32(weights), uint32(p.offsets[side]));
      const uint32 sum = dp4a<false, false>(uint32(bytes >> 32), uint32(weights >> 32), low);
      return convert<Packed>(sum - __umulhi(sum, p.reciprocal + 1) * uint32(p.value));
    }
  };

  const Packing& packing;
  uint32* stashes;  // This thread's residues, four to a word: each block's, then each tile's.
  bool by_residues, usable, finishes;

  INLINE ResidueScheme(const Call& call, const Problem& p, const Packing& packing, int accumulators,
                       int threads)
      : LimbScheme(call, p, packing, accumulators, threads), packing(packing) {
    stashes = reinterpret_cast<uint32*>(call.scratch + packing.stashes) + threadIdx.x;
    by_residues = are_cheaper(Surveys(call, packing));
    usable = by_residues || packing.round == 0;
    finishes = !by_residues || packing.round == 1;
  }

  template <class Loop>
  INLINE void multiply(Loop& loop, const WorkTile& work) {
    if (!by_residues) return LimbScheme::multiply(loop, work);
    constexpr int WORDS = Loop::ACCUMULATORS / 4;
    // The first round's must last until the next launch; the second's are used at once.
    uint32* const of_round[2] = {
        stashes + int64(gridDim.x + work.number) * EACH_ROUND * WORDS * stride,
        stashes + blockIdx.x * EACH_ROUND * WORDS * stride};
    NO_UNROLL
    for (int plane = 0; plane < EACH_ROUND; ++plane) {
      loop.template run<uint8, uint8>(plane, plane, work.first, work.last);
      stash(loop, packing.moduli[packing.round * EACH_ROUND + plane],
            (packing.round ? of_round[1] : of_round[0]) + plane * WORDS * stride);
    }
    NO_UNROLL
    for (int word = 0; finishes && word < WORDS; word += 2) rebuild<WORDS>(of_round, word);
    flushed = true;
  }

 private:
  template <class Loop>
  INLINE void stash(Loop& loop, const SmallModulus& p, uint32* to) const {
    UNROLL
    for (int first = 0; first < Loop::ACCUMULATORS; first += 4) {
      Vector<uint8, 4> residues = {};
      UNROLL
      for (int i = 0; i < 4; ++i) {
        uint32& sum = loop.acc[first + i];
        const uint32 rest = sum - __umulhi(sum, p.reciprocal) * uint32(p.value);
        residues.set(i, smaller(rest, rest - uint32(p.value)));
        sum = 0;
      }
      to[first / 4 * stride] = residues.words[0];
    }
  }

  // Rebuilds eight totals, from two words of each plane.
  template <int WORDS>
  INLINE void rebuild(uint32* const (&of_round)[2], int word) const {
    constexpr int FRACTION_BITS = 22;
    uint64 sums[8] = {};
    uint32 quotients[8] = {};
    UNROLL
    for (int m = 0; m < MODULI; ++m) {
      const SmallModulus& p = packing.moduli[m];
      const uint32* from = of_round[m / EACH_ROUND] + (m % EACH_ROUND * WORDS + word) * stride;
      const Vector<uint8, 8> residues = {{from[0], from[stride]}};
      UNROLL
      for (int i = 0; i < 8; ++i) {
        sums[i] += residues[i] * uint64(p.others);
        quotients[i] += residues[i] * (uint32(p.reciprocal) >> (32 - FRACTION_BITS));
      }
    }
    const uint64 product = uint64(packing.moduli[0].others) * packing.moduli[0].value;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint32 quotient = (quotients[i] + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS;
      totals[(4 * word + i) * stride] = sums[i] - quotient * product;
    }
  }
};
