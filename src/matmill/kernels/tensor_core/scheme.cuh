// Chooses the scheme, which applies a number format (formats.cuh) to packed planes.
//
// pack.cu asks a scheme to `cut` and `survey` elements. In wgmma.cu and mma.cu, its `multiply` runs
// the main loop over each pair of planes, and `sum` then reads a result from the accumulators.
// A launch does nothing unless the scheme is `usable`, and stores only if it `finishes`. The cells
// that it `refuses` are left to a plain kernel.
#include "bits.cuh"
#include "float_residues.cuh"
#include "floats.cuh"
#include "integer_residues.cuh"

using FloatFormat =
    conditional_t<TF32, Tf32, conditional_t<PIECES == 3, Bfloat16x3, WholeFloat<Packed>>>;
using ResidueScheme = conditional_t<GUARDED, FloatResidueScheme<Result>, IntegerResidueScheme>;
using ByteScheme = conditional_t<PER_PACKED == 8, BitScheme,
                                 conditional_t<MODULI != 0, ResidueScheme, LimbScheme>>;
using Scheme = conditional_t<is_same<Packed, uint8>, ByteScheme, FloatScheme<FloatFormat>>;

// `more` is for the main loop's own epilogue.
template <class Scheme, class Loop, class... More>
INLINE void store_tile(const Scheme& scheme, Loop& loop, const WorkTile& work, const Output& out,
                       const More&... more) {
  if (!scheme.finishes || scheme.refuses(work.matrix, work.row, work.col)) return;
  if constexpr (Scheme::STORES_ITSELF) scheme.store(loop, work, out);
  else loop.store(scheme, out, work.row, work.col, more...);
}
