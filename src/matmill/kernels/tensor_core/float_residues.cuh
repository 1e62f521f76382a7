// The scheme for floats by residues. docs/accuracy.md has the proof of its bound.
//
// scan.cu gives each line a power of two, which scales it to integers. Those are multiplied exactly
// (residues.cuh), so the only error is in rounding to them. A first launch, the guard, multiplies
// a plane of magnitudes rounded down, to bound |A| @ |B| from below. It refuses each cell
// in which some element's error might be too large a share of that.
#include "residues.cuh"

// What scan.cu finds of a row of A or a column of B.
struct alignas(16) LineScale {
  int exponent;  // The line times 2^exponent is rounded to integers.
  int shift;     // Those, shifted right, are the plane of magnitudes.
  float error;   // The line's share of the bound on a result's error. Infinite if it is refused.
  float weight;  // Its factor in the product of magnitudes that an error needs. 0 if it is zeros.

  static INLINE LineScale* all(const Call& call, const Packing& packing, bool of_b) {
    return reinterpret_cast<LineScale*>(call.scratch + packing.scales[of_b]);
  }
};

template <class Result>
struct FloatResidueScheme : PlainScheme {
  static constexpr int COMPONENTS = parts_of<Result>, GUARD = -1;
  using Real = decltype(part_of(Result{}, 0));
  using Integer = Signed<sizeof(Real)>;
  static constexpr int LIMBS = sizeof(Real) / 4 + 1;
  static constexpr bool STORES_ITSELF = true;

  struct Cutter {
    const Call& call;
    const Packing& packing;

    struct Scaled {
      Integer parts[COMPONENTS];
      int shift;
    };

    // `line` counts on through the stored matrices.
    template <class T>
    INLINE Scaled prepare(T element, bool of_b, int64 line) const {
      const LineScale scale = LineScale::all(call, packing, of_b)[line];
      Scaled scaled = {{}, scale.shift};
      UNROLL
      for (int i = 0; i < COMPONENTS; ++i)
        scaled.parts[i] = rounded(part_of(convert<Result>(element), i), scale.exponent);
      return scaled;
    }

    INLINE uint8 cut(const Scaled& x, int plane, SignedPart) const {
      return residue_of(x.parts, packing.moduli[packing.round * EACH_ROUND + plane]);
    }

    static INLINE uint8 magnitude(const Scaled& x) {
      const auto part = [&](int i) -> uint32 {
        return smaller<Integer>(larger(x.parts[i], -x.parts[i]) >> x.shift, 255);
      };
      if constexpr (COMPONENTS == 1) return part(0);
      else return smaller(uint32(sqrtf(part(0) * part(0) + part(1) * part(1))), 255u);
    }

   private:
    static INLINE int32 rounded(float x, int exponent) {
      return __float2int_rn(x * __int_as_float(127 + exponent << 23));
    }
    static INLINE int64 rounded(double x, int exponent) {
      return __double2ll_rn(x * __hiloint2double(1023 + exponent << 20, 0));
    }
  };

  const Call& call;
  const Problem& p;
  const Packing& packing;
  Stash stash;

  INLINE FloatResidueScheme(const Call& call, const Problem& p, const Packing& packing, int,
                            int threads)
      : call(call), p(p), packing(packing), stash(call, packing, threads) {}

  INLINE bool refuses(int matrix, int row, int col) const {
    return packing.round != GUARD && packing.refusals.has(call, p, matrix, row, col);
  }

  template <class Loop>
  INLINE void multiply(Loop& loop, const WorkTile& work) {
    if (packing.round != GUARD) return stash.fill(loop, work);
    loop.template run<uint8, uint8>(0, 0, work.first, work.last);
    if constexpr (Loop::ACCUMULATORS > 0)
      if (!is_accurate(loop, rows_of(work), cols_of(work)))
        packing.refusals.add(call, work.matrix, work.row, work.col);
  }

  template <class Loop>
  INLINE void store(const Loop& loop, const WorkTile& work, const Output& out) const {
    const Scales a = rows_of(work), b = cols_of(work);
    constexpr int WORDS = Loop::ACCUMULATORS / 4, AT_ONCE = 8 / COMPONENTS;
    NO_UNROLL
    for (int first = 0; stash.is_last_round() && first < Loop::ACCUMULATORS; first += AT_ONCE) {
      Rebuilt<LIMBS> results[AT_ONCE][COMPONENTS] = {};
      int exponents[AT_ONCE];
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i)
        exponents[i] = packing.dropped_bits - a[loop.row_of(first + i)].exponent -
                       b[loop.col_of(first + i)].exponent;
      stash.rebuild<WORDS>(results, first / 4);
      UNROLL
      for (int i = 0; i < AT_ONCE; i += 2) {
        Real parts[2][COMPONENTS];
        UNROLL
        for (int j = 0; j < 2 * COMPONENTS; ++j)
          parts[j / COMPONENTS][j % COMPONENTS] =
              value_of(results[i + j / COMPONENTS][j % COMPONENTS], exponents[i + j / COMPONENTS]);
        const Accumulator pair[2] = {convert<Accumulator>(bit_cast<Result>(parts[0])),
                                     convert<Accumulator>(bit_cast<Result>(parts[1]))};
        out.store<2>(work.row + loop.row_of(first + i), work.col + loop.col_of(first + i), pair);
      }
    }
  }

 private:
  // A tile's lines. Those past the end read as zeros.
  struct Scales {
    const LineScale* matrix;
    int first, end;

    INLINE LineScale operator[](int line) const {
      return first + line < end ? matrix[first + line] : LineScale{};
    }
  };

  INLINE Scales rows_of(const WorkTile& work) const {
    return {LineScale::all(call, packing, false) + p.offset(packing.a.index, work.matrix) * p.m,
            work.row, int(p.m)};
  }
  INLINE Scales cols_of(const WorkTile& work) const {
    return {LineScale::all(call, packing, true) + p.offset(packing.b.index, work.matrix) * p.n,
            work.col, int(p.n)};
  }

  template <class Loop>
  INLINE bool is_accurate(const Loop& loop, const Scales& a, const Scales& b) const {
    bool is_accurate = true;
    UNROLL
    for (int i = 0; i < Loop::ACCUMULATORS; ++i) {
      const LineScale x = a[loop.row_of(i)], y = b[loop.col_of(i)];
      const float error = x.error + y.error;
      is_accurate &= error < 0x1p127f;
      is_accurate &= __float2uint_ru(error * (x.weight * y.weight)) <= loop.acc[i];
    }
    return is_accurate;
  }

  // The weights lack their lowest `dropped_bits`. Rounding the noise of that away keeps a sum of
  // whole numbers exact.
  INLINE Real value_of(Rebuilt<LIMBS>& x, int exponent) const {
    const uint32 noise = packing.dropped_bits ? (1 << NOISE_BITS) - 1 : 0;
    x.lower[0] += noise / 2;
    const int64 high = x.finish(packing);
    if constexpr (LIMBS == 2) return ldexpf(high & ~int64(noise), exponent);
    else return ldexp(fma(double(high), 0x1p32, double(uint32(x.lower[0]) & ~noise)), exponent);
  }
};
