// Writes part of a table of addresses to the scratch, for matrices that lie apart.
//
// They arrive as a kernel parameter, so a captured graph keeps its own copy.
#include "constants"

struct Call {
  const uint8 *a, *b, *out;
  uint64 *scratch, scalars[4];
};
struct Part {
  int64 first, count;
};
struct Addresses {
  uint64 at[CAPACITY];
};

extern "C" __global__ void addresses(const Call call, const Part part,
                                     const __grid_constant__ Addresses given) {
  griddepcontrol_wait();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < part.count) call.scratch[part.first + i] = given.at[i];
}
