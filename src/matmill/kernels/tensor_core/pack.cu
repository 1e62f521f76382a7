// Cuts both operands into planes, whatever their strides, and surveys their values on the way.
//
// A thread reads a register tile of a few lines and writes a word or more of each line of each
// plane, so transposing needs no shared memory. Large operands are packed in two passes, because
// most integers are small: the first writes one plane, and the second runs only if more are needed.
#include "scheme.cuh"

enum { WHOLE, FIRST_PLANE, REST };

// Cuts as the scheme does when it has no survey to go by.
struct SchemeCutter {
  template <class T>
  INLINE Packed cut(T element, int plane, SignedPart part) const {
    return Scheme::cut(element, plane, part);
  }
};

struct Pass {
  int64 which;
};

// How a thread takes one operand: in register tiles of LINES by DEPTH, writing COPIES lines for
// each read.
template <class T, int LINES, int DEPTH, bool ALONG_K, int WIDTH, int COPIES, bool IS_B>
struct Operand {
  conditional_t<IS_B ? B_NESTED : A_NESTED, NestedLines<T, NEST_RANK>, Lines<T>> source;
  const Strides& strides;
  int64 lines;
  const Planes& planes;
  int rank;  // The grid's threads take tiles in turn, in this order.
};

// Writes the first `wanted` planes, and returns the survey. A `speculative` pass stops writing at
// the first value that needs a second plane, and stops altogether at one that needs them all.
template <class T, int LINES, int DEPTH, bool ALONG_K, int WIDTH, int COPIES, bool IS_B,
          class Cutter>
INLINE uint64 pack_operand(const Operand<T, LINES, DEPTH, ALONG_K, WIDTH, COPIES, IS_B>& operand,
                           const Problem& p, uint8* scratch, Cutter cutter, int wanted,
                           bool speculative) {
  const auto& [source, strides, lines, planes, rank] = operand;
  constexpr int PACKED = DEPTH * PARTS, NEAR = 4;
  // Where complex numbers are taken apart, `part_of_b` sees to this.
  constexpr bool CONJUGATES = PARTS == 1 && (IS_B ? B_CONJUGATED : A_CONJUGATED);
  // Neighbouring threads follow the source, but always write at least 64 bytes together.
  const int64 depths = ceil_div(p.k, DEPTH), near = ALONG_K ? depths : smaller<int64>(NEAR, depths);
  const int64 far = ALONG_K ? 1 : ceil_div(depths, NEAR), groups = ceil_div(lines, LINES);
  uint64 survey = 0;
  for (int64 index = rank; index < near * groups * far * planes.matrices;
       index += gridDim.x * THREADS) {
    int64 matrix = index, k = take(matrix, near) * DEPTH;
    const int64 line = take(matrix, groups) * LINES;
    if (!ALONG_K) k += take(matrix, far) * near * DEPTH;
    if (k >= p.k) continue;

    auto from = source.from(line, k);
    UNROLL
    for (int axis = 0; axis < BATCH_RANK; ++axis)
      if (BATCH_RANK == 1) from.first += matrix * strides.batch[0];
      else if (planes.index[axis])
        from.first += matrix / planes.index[axis] % p.batch[axis] * strides.batch[axis];
    const int valid = valid_count(line, lines, LINES);
    RegisterTile<T, LINES, DEPTH, ALONG_K, WIDTH> tile;
    tile.read(from, valid, valid_count(k, p.k, DEPTH));

    UNROLL
    for (int i = 0; i < LINES * DEPTH; ++i)
      if (SURVEYED) survey |= Scheme::survey(tile.at(i / DEPTH, i % DEPTH));
    if (speculative) {
      const int needed = Scheme::planes_needed<T>(survey);
      if (needed > 1 && needed == Scheme::PLANES<T>) break;
      if (needed > 1) continue;
    }

    uint8* to = scratch + planes.offset + matrix * planes.matrix_stride +
                line * COPIES * planes.pitch + k * PARTS * sizeof(Packed);
    const auto write = [&, pitch = planes.pitch, plane_stride = planes.plane_stride](int plane) {
      UNROLL
      for (int i = 0; i < LINES * COPIES; ++i) {
        Vector<Packed, PACKED> pieces = {};
        UNROLL
        for (int j = 0; j < PACKED; ++j) {
          const auto part = COPIES > 1 ? part_of_b(j % PARTS, i % COPIES) : SignedPart{j % PARTS};
          const T element = conjugate_if<CONJUGATES>(tile.at(i / COPIES, j / PARTS));
          pieces.set(j, cutter.cut(element, plane, part));
        }
        if (i / COPIES < valid)
          store(reinterpret_cast<Packed*>(to + plane * plane_stride + i * pitch), pieces);
      }
    };
    if constexpr (is_same<Cutter, SchemeCutter>) {
      UNROLL
      for (int plane = 0; plane < Scheme::PLANES<T>; ++plane)
        if (plane < wanted) write(plane);
    } else {
      NO_UNROLL  // The constants of every modulus would not fit the registers.
      for (int plane = 0; plane < wanted; ++plane) write(plane);
    }
  }
  return survey;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    pack(const __grid_constant__ Call call, const __grid_constant__ Problem p,
         const __grid_constant__ Packing packing, const Pass pass) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  // B is taken from the far end of the grid, so that small operands are packed side by side.
  const int rank = blockIdx.x * THREADS + threadIdx.x;
  const int rank_from_end = (gridDim.x - 1 - blockIdx.x) * THREADS + threadIdx.x;
  const Operand<A, A_LINES, A_DEPTH, A_ALONG_K, A_WIDTH, 1, false> a = {rows_of_a(call, p, 0), p.a,
                                                                        p.m, packing.a, rank};
  const Operand<B, B_LINES, B_DEPTH, B_ALONG_K, B_WIDTH, PARTS, true> b = {
      cols_of_b(call, p, 0), p.b, p.n, packing.b, rank_from_end};

  const bool speculative = pass.which == FIRST_PLANE;
  int a_planes = speculative ? 1 : 8, b_planes = a_planes;
  if (pass.which == REST) {
    const Surveys seen(call, packing);
    if constexpr (MODULI > 0) {
      if (ResidueScheme::are_cheaper(seen)) {
        pack_operand(a, p, call.scratch, ResidueScheme::Cutter{packing, 0},
                     ResidueScheme::EACH_ROUND, false);
        pack_operand(b, p, call.scratch, ResidueScheme::Cutter{packing, 1},
                     ResidueScheme::EACH_ROUND, false);
        return;
      }
      if (packing.round > 0) return;
    }
    a_planes = Scheme::planes_needed<A>(seen.a), b_planes = Scheme::planes_needed<B>(seen.b);
  }

  Vector<uint64, 2> survey = {};
  if (!A_IN_PLACE && (pass.which != REST || a_planes > 1))
    survey.set(0, pack_operand(a, p, call.scratch, SchemeCutter{}, a_planes, speculative));
  if (!B_IN_PLACE && !B_SHARES_PLANES && (pass.which != REST || b_planes > 1))
    survey.set(1, pack_operand(b, p, call.scratch, SchemeCutter{}, b_planes, speculative));
  if (!SURVEYED || pass.which == REST) return;

  __shared__ uint64 warp_surveys[2][THREADS / 32];
  UNROLL
  for (int side = 0; side < 2; ++side) {
    uint64 seen = survey[side];
    UNROLL
    for (int mask = 16; mask; mask /= 2) seen |= shuffle_xor(seen, mask);
    if (threadIdx.x % 32 == 0) warp_surveys[side][threadIdx.x / 32] = seen;
  }
  __syncthreads();
  if (threadIdx.x < 2) {
    uint64 seen = 0;
    for (const uint64 other : warp_surveys[threadIdx.x]) seen |= other;
    reinterpret_cast<uint64*>(call.scratch + packing.surveys)[2 * blockIdx.x + threadIdx.x] = seen;
  }
}
