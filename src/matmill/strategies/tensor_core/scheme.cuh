// How this product's type is cut into planes and put together again.
#include "floats.cuh"
#include "residues.cuh"

using Scheme = Either<!same<Packed, uint8>, Floats, Either<MODULI != 0, Residues, Limbs>>;
