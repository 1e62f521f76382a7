// Operands as tensor cores want them: planes of Packed values, with each line contiguous along K.
//
// formats.cuh says how an element is cut into planes and which pairs are multiplied.
// An element becomes PARTS packed values in each plane: two where a complex one is taken apart.
#include "../scheduler.cuh"
#include "formats.cuh"

// Every main loop advances along K by this many bytes a step: one swizzled row of shared memory.
constexpr int STEP_BYTES = 128;
constexpr int STEP = STEP_BYTES / sizeof(Packed) * PER_PACKED;

INLINE int64 line_bytes(int64 k) {
  return ceil_div(k, K_MULTIPLE) * K_MULTIPLE * PARTS * sizeof(Packed) / PER_PACKED;
}

// Offsets into the scratch, and strides, are in bytes.
struct Planes {
  int64 offset, pitch, matrix_stride, plane_stride;
  int64 matrices;           // How many are packed: a broadcast one counts once.
  int64 index[BATCH_RANK];  // Batch strides, in units of matrix_stride.

  // Where the first plane of a matrix begins. IN_PLACE, the operand is its own only plane.
  template <bool IN_PLACE>
  INLINE const uint8* matrix(const void* operand, const Call& call, const Problem& p,
                             int64 number) const {
    const uint8* first = IN_PLACE ? static_cast<const uint8*>(operand) : call.scratch + offset;
    return first + p.offset(index, number) * matrix_stride;
  }

  // Where the one that is packed as this `number` lies in the operand.
  INLINE int64 offset_of(int64 number, const Problem& p, const Strides& strides) const {
    if constexpr (BATCH_RANK == 1) return number * strides.batch[0];
    int64 total = 0;
    UNROLL
    for (int axis = 0; axis < BATCH_RANK; ++axis)
      if (index[axis]) total += number / index[axis] % p.batch[axis] * strides.batch[axis];
    return total;
  }
};

// One plane of residues.cuh.
struct SmallModulus {
  // With its top bit flipped, a number's residue is its bytes · byte_weights + offset.
  uint32 byte_weights[2][2];         // For each part of a complex one.
  uint32 value, reciprocal, offset;  // p, and just under 2^32 / p.
  uint32 fraction, weight[3];        // W / P, and W.
};

struct Packing {
  Planes a, b;
  int64 blocks;                // Of pack.cu.
  int64 surveys;               // A word for A and one for B from each of them: what values it saw.
  int64 totals;                // Room for each consumer thread's 64-bit totals.
  Refusals earlier, refusals;  // The only cells to multiply, and those that are left.
  int64 scales[2], stashes, round;  // The rest is for residues.
  uint32 minus_product[3];
  int dropped_bits;  // From P and from each W.
  float longest_norm;
  SmallModulus moduli[larger(MODULI, 1)];
};

// What holds for a scheme unless it says otherwise.
struct PlainScheme {
  static constexpr bool usable = true, finishes = true, STORES_ITSELF = false, HAS_OUTLIERS = false;
  static INLINE bool refuses(int, int, int) { return false; }

  struct PlaneCutter {
    const Call& call;

    template <class T>
    INLINE T prepare(T element, bool, int64) const {
      return element;
    }
  };
};

// The union of every block's survey, for A and for B. A whole warp calls it.
struct Surveys {
  uint64 a = 0, b = 0;

  INLINE Surveys(const Call& call, const Packing& packing) {
    if constexpr (!SURVEYED) return;
    const uint64* words = reinterpret_cast<const uint64*>(call.scratch + packing.surveys);
    constexpr int IN_FLIGHT = 9;
    for (int first = threadIdx.x % 32; first < packing.blocks; first += 32 * IN_FLIGHT) {
      UNROLL
      for (int i = first; i < first + 32 * IN_FLIGHT; i += 32) {
        const auto seen = i < int(packing.blocks) ? load<2>(words + 2 * i) : Vector<uint64, 2>{};
        a |= seen[0], b |= seen[B_SHARES_PLANES ? 0 : 1];
      }
    }
    UNROLL
    for (int mask = 16; mask; mask /= 2) a |= shuffle_xor(a, mask), b |= shuffle_xor(b, mask);
  }
};

// The 128-byte swizzle: where a row's 16-byte `chunk` lies, so that no column has bank conflicts.
INLINE int swizzled(int row, int chunk) { return row * STEP_BYTES + (chunk ^ row % 8) * 16; }
