// For kernels that walk whole arrays of any shape, rather than multiply them.
#include "vectors.cuh"
#include "constants"

struct Call {
  const uint8 *first, *second;
  uint8 *target, *scratch;
  uint64 scalars[4];
};

// Strides are in bytes.
struct Axes {
  int64 count, size[RANK], source[RANK], target[RANK];

  INLINE int64 offset(const int64 (&strides)[RANK], int64 index) const {
    return offset_in(size, strides, index);
  }
};

INLINE int64 first_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE int64 all_threads() { return int64(gridDim.x) * blockDim.x; }

// Each block writes the largest of its threads' values, in row `slot` of SLOTS rows of words.
template <int SLOTS>
INLINE void report_largest(const Call& call, int slot, uint64 value) {
  __shared__ uint64 warps[SLOTS][32];
  UNROLL
  for (int mask = 16; mask; mask /= 2) value = larger(value, shuffle_xor(value, mask));
  if (threadIdx.x % 32 == 0) warps[slot][threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = larger(value, warps[slot][warp]);
  reinterpret_cast<uint64*>(call.target)[slot * gridDim.x + blockIdx.x] = value;
}
