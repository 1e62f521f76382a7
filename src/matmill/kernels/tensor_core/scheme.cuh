// Chooses the scheme, which applies a number format (formats.cuh) to packed planes.
//
// pack.cu asks a scheme to `cut` and `survey` elements. In wgmma.cu and mma.cu, its `multiply` runs
// the main loop over each pair of planes, and `sum` then reads a result from the accumulators.
// A launch does nothing unless the scheme is `usable`, and stores only if it `finishes`.
#include "floats.cuh"
#include "residues.cuh"

using FloatFormat =
    conditional_t<TF32, Tf32, conditional_t<PIECES == 3, Bfloat16x3, WholeFloat<Packed>>>;
using Scheme = conditional_t<!is_same<Packed, uint8>, FloatScheme<FloatFormat>,
                             conditional_t<MODULI != 0, ResidueScheme, LimbScheme>>;
