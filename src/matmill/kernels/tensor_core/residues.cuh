// Products by residues: one int8 product modulo each of MODULI coprime numbers up to 256.
//
// Their product P is over twice any result. By the Chinese remainder theorem the result is then
// Σ y·W - q·P, where y is a residue, its weight W is 1 modulo its own modulus and 0 modulo the
// others, and q = round(Σ y·W/P).
//
// A complex product takes two real ones for each modulus, of re + s·im and of re - s·im, where
// s² = -1 modulo it. Their sum and their difference give the residues of its two parts.
//
// Where all the planes at once would not fit the scratch, there are two rounds of half each.
#include "planes.cuh"

// The residue of a number, or of re + s·im, from its bytes.
template <class Integer, int COUNT>
INLINE uint8 residue_of(const Integer (&parts)[COUNT], const SmallModulus& p) {
  constexpr int WORDS = sizeof(Integer) / 4;
  uint32 sum = p.offset;
  UNROLL
  for (int i = 0; i < COUNT * WORDS; ++i) {
    const uint32 word = uint64(parts[i / WORDS]) >> i % WORDS * 32;
    sum = dp4a<false, false>(word ^ uint32(i % WORDS == WORDS - 1) << 31,
                             p.byte_weights[i / WORDS][i % WORDS], sum);
  }
  return sum - __umulhi(sum, p.reciprocal + 1) * p.value;
}

// One result, as it is rebuilt from zeros, modulo 2^(32·LIMBS).
template <int LIMBS>
struct Rebuilt {
  static constexpr int FRACTION_BITS = 18;
  uint64 lower[LIMBS - 1];
  uint32 top, quotient;

  INLINE void add(uint32 y, const SmallModulus& p) { add(y, p.weight), quotient += y * p.fraction; }

  // Returns the highest 64 bits. With three limbs, the rest are then those of `lower[0]`.
  INLINE int64 finish(const Packing& packing) {
    add((quotient + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS, packing.minus_product);
    return lower[LIMBS - 2] + (LIMBS == 3 ? lower[0] >> 32 : 0) + (uint64(top) << 32);
  }

 private:
  INLINE void add(uint32 y, const uint32 (&limbs)[3]) {
    UNROLL
    for (int i = 0; i < LIMBS - 1; ++i) lower[i] += uint64(y) * limbs[i];
    top += y * limbs[LIMBS - 1];
  }
};

// A thread's residues of its results. They wait in the scratch, four to a word.
struct Stash {
  static constexpr int ROUNDS = ceil_div(larger(MODULI, 1), EACH_ROUND);
  const Packing& packing;
  uint32* first;  // Each block's, and then for a first round of two, each tile's.
  int stride;
  uint32* of_round[2];

  INLINE Stash(const Call& call, const Packing& packing, int threads)
      : packing(packing),
        first(reinterpret_cast<uint32*>(call.scratch + packing.stashes) + threadIdx.x),
        stride(threads) {}

  static INLINE int planes_in(int round) {
    return smaller(EACH_ROUND, MODULI - round * EACH_ROUND);
  }
  INLINE bool is_last_round() const { return packing.round == ROUNDS - 1; }

  // Multiplies this round's planes of one tile.
  template <class Loop>
  INLINE void fill(Loop& loop, const WorkTile& work) {
    constexpr int WORDS = Loop::ACCUMULATORS / 4;
    of_round[0] = first + int64(gridDim.x + work.number) * EACH_ROUND * WORDS * stride;
    of_round[ROUNDS - 1] = first + blockIdx.x * EACH_ROUND * WORDS * stride;
    uint32* to = is_last_round() ? of_round[ROUNDS - 1] : of_round[0];
    NO_UNROLL
    for (int plane = 0; plane < planes_in(packing.round); ++plane, to += WORDS * stride) {
      loop.template run<uint8, uint8>(plane, plane, work.first, work.last);
      const SmallModulus& p = packing.moduli[packing.round * EACH_ROUND + plane];
      UNROLL
      for (int word = 0; word < WORDS; ++word) {
        uint32 residues[4];
        UNROLL
        for (int i = 0; i < 4; ++i) {
          uint32& sum = loop.acc[4 * word + i];
          const uint32 rest = sum - __umulhi(sum, p.reciprocal) * p.value;
          residues[i] = smaller(rest, rest - p.value), sum = 0;
        }
        to[word * stride] = gather_bytes(residues, 0);
      }
    }
  }

  // Adds up the residues of COUNT accumulators, from the first of a `word`.
  template <int WORDS, int LIMBS, int COUNT, int COMPONENTS>
  INLINE void rebuild(Rebuilt<LIMBS> (&results)[COUNT][COMPONENTS], int word) const {
    Vector<uint8, COUNT> residues[larger(MODULI, 1)];
    UNROLL
    for (int i = 0; i < MODULI * COUNT / 4; ++i) {
      const int m = i / (COUNT / 4), next = i % (COUNT / 4);
      residues[m].words[next] =
          of_round[m / EACH_ROUND][(m % EACH_ROUND * WORDS + word + next) * stride];
    }
    UNROLL
    for (int m = 0; m < MODULI; m += COMPONENTS) {
      const SmallModulus* p = packing.moduli + m;
      UNROLL
      for (int i = 0; i < COUNT; ++i) {
        const uint32 u = residues[m][i], v = COMPONENTS == 2 ? residues[m + 1][i] : 0;
        results[i][0].add(u + v, p[0]);
        if constexpr (COMPONENTS == 2) results[i][1].add(u - v + p->value, p[1]);
      }
    }
  }
};
