// Cuts both operands into planes, whatever their strides, and surveys their values on the way.
//
// A thread reads a register tile of a few lines and writes a word or more of each line of each
// plane, so transposing needs no shared memory. Large operands are packed in two passes, because
// most integers are small: the first writes one plane, and the second runs only if more are needed.
// For split floats, the second runs only if there are outliers, and refuses their cells.
#include "scheme.cuh"

enum { WHOLE, FIRST_PLANE, REST };

struct Pass {
  int64 which;
};

// How a thread takes one operand: in register tiles of LINES by DEPTH.
template <class T, bool IS_B, int LINES, int DEPTH, bool ALONG_K, int WIDTH, bool UNALIGNED>
struct Operand {
  using Element = T;
  using Tile = RegisterTile<T, LINES, DEPTH, ALONG_K, WIDTH, UNALIGNED>;
  static constexpr int COPIES = IS_B ? PARTS : 1;  // Lines that are written for each that is read.
  static constexpr bool SCATTERED = IS_B ? B_SCATTERED : A_SCATTERED;
  // Where complex numbers are taken apart, `part_of_b` sees to this.
  static constexpr bool CONJUGATES = PARTS == 1 && (IS_B ? B_CONJUGATED : A_CONJUGATED);

  const Call& call;
  const Problem& p;
  conditional_t<IS_B ? B_NESTED : A_NESTED, NestedLines<T, NEST_RANK>, Lines<T>> source;
  const Strides& strides;
  int64 lines;
  const Planes& planes;
  int rank;  // The grid's threads take tiles in turn, in this order.

  // Calls each(tile, matrix, line, k) for this thread's tiles, until it returns false.
  template <class Each>
  INLINE void for_my_tiles(Each each) const {
    // Neighbouring threads follow the source, but write some sectors together.
    constexpr int NEAR = PER_PACKED > 1 || GUARDED ? 8 : 4;  // These write less of each element.
    const int64 depths = ceil_div(ceil_div(p.k, K_MULTIPLE) * K_MULTIPLE, DEPTH);
    const int64 near = ALONG_K ? depths : smaller<int64>(NEAR, depths);
    const int64 far = ALONG_K ? 1 : ceil_div(depths, NEAR), groups = ceil_div(lines, LINES);
    // Where neither lines nor K are contiguous, the batch may be.
    const int64 step = strides.batch[BATCH_RANK - 1];
    const int64 abreast = step && step * sizeof(T) < 32 ? p.batch[BATCH_RANK - 1] : 1;
    for (int64 index = rank; index < near * groups * far * planes.matrices;
         index += gridDim.x * THREADS) {
      int64 matrix = index, depth = take(matrix, near);
      const int64 innermost = SCATTERED ? take(matrix, abreast) : 0;
      const int64 line = take(matrix, groups) * LINES;
      if (!ALONG_K) depth += take(matrix, far) * near;
      if (SCATTERED) matrix = matrix * abreast + innermost;
      if (depth >= depths) continue;
      auto from = source.from(line, depth * DEPTH);
      from.first += planes.offset_of(matrix, p, strides);
      Tile tile;
      read(tile, from, valid_count(line, lines, LINES), valid_count(depth * DEPTH, p.k, DEPTH));
      if (!each(tile, matrix, line, depth * DEPTH)) return;
    }
  }

  template <class Source>
  INLINE void read(Tile& tile, Source from, int valid, int depth) const {
    if constexpr (UNALIGNED) {
      const T* last = from.from(ALONG_K ? LINES - 1 : 0, ALONG_K ? 0 : DEPTH - 1).first;
      const T* highest = larger(from.first, last) + (ALONG_K ? DEPTH : LINES) - 1;
      if (valid == LINES && depth == DEPTH && !overhangs(highest, source.first + strides.end))
        return tile.read_if(true, from);
    }
    tile.read(from, valid, depth);
  }

  INLINE uint8* place(int64 matrix, int64 line, int64 k) const {
    return call.scratch + planes.offset + matrix * planes.matrix_stride +
           line * COPIES * planes.pitch + k * PARTS * sizeof(Packed) / PER_PACKED;
  }

  // What a cutter makes of each element, before any plane is cut.
  template <class Cutter>
  struct Prepared {
    decltype(((Cutter*)0)->prepare(T{}, IS_B, 0)) values[LINES][DEPTH];
  };

  template <class Cutter>
  INLINE auto prepare(const Cutter& cutter, const Tile& tile, int64 matrix, int64 line) const {
    Prepared<Cutter> prepared;
    UNROLL
    for (int i = 0; i < LINES * DEPTH; ++i)
      prepared.values[i / DEPTH][i % DEPTH] =
          cutter.prepare(conjugate_if<CONJUGATES>(tile.at(i / DEPTH, i % DEPTH)), IS_B,
                         matrix * lines + smaller(line + i / DEPTH, lines - 1));
    return prepared;
  }

  // Writes one plane of a tile, as cut(value, part) gives it.
  template <class Value, class Cut>
  INLINE void write(const Value (&values)[LINES][DEPTH], uint8* to, int64 line, Cut cut) const {
    const int valid = valid_count(line, lines, LINES);
    UNROLL
    for (int i = 0; i < LINES * COPIES; ++i) {
      Vector<Packed, DEPTH * PARTS> pieces = {};
      UNROLL
      for (int j = 0; j < DEPTH * PARTS; ++j) {
        const auto part = COPIES > 1 ? part_of_b(j % PARTS, i % COPIES) : SignedPart{j % PARTS};
        pieces.set(j, cut(values[i / COPIES][j / PARTS], part));
      }
      if (i / COPIES < valid) store(reinterpret_cast<Packed*>(to + i * planes.pitch), pieces);
    }
  }

  // Writes the first `wanted` planes, and returns the survey. A `speculative` pass stops writing at
  // the first value that needs a second plane, and stops altogether at one that needs them all.
  template <class Scheme>
  INLINE uint64 pack_planes(int wanted, bool speculative) const {
    const typename Scheme::PlaneCutter cutter{call};
    uint64 survey = 0;
    for_my_tiles([&](const Tile& tile, int64 matrix, int64 line, int64 k) {
      const auto prepared = prepare(cutter, tile, matrix, line);
      UNROLL
      for (int i = 0; i < LINES * DEPTH; ++i)
        if (SURVEYED) survey |= Scheme::survey(prepared.values[i / DEPTH][i % DEPTH]);
      const int needed = speculative ? Scheme::template planes_needed<T>(survey) : 0;
      if (needed > 1) return needed < Scheme::template PLANES<T>;
      uint8* to = place(matrix, line, k);
      UNROLL
      for (int plane = 0; plane < Scheme::template PLANES<T>; ++plane)
        if (plane < wanted)
          write(prepared.values, to + plane * planes.plane_stride, line,
                [&](auto value, SignedPart part) { return Scheme::cut(value, plane, part); });
      return true;
    });
    return survey;
  }

  template <class Cutter>
  INLINE void pack_residues(const Cutter& cutter, int round) const {
    for_my_tiles([&](const Tile& tile, int64 matrix, int64 line, int64 k) {
      const auto prepared = prepare(cutter, tile, matrix, line);
      uint8* to = place(matrix, line, k);
      NO_UNROLL  // The constants of every modulus would not fit the registers.
      for (int plane = 0; plane < Stash::planes_in(round); ++plane, to += planes.plane_stride)
        write(prepared.values, to, line,
              [&](const auto& value, SignedPart part) { return cutter.cut(value, plane, part); });
      return true;
    });
  }

  template <class Cutter>
  INLINE void pack_magnitudes(const Cutter& cutter) const {
    for_my_tiles([&](const Tile& tile, int64 matrix, int64 line, int64 k) {
      write(prepare(cutter, tile, matrix, line).values, place(matrix, line, k), line,
            [&](const auto& value, SignedPart) { return cutter.magnitude(value); });
      return true;
    });
  }

  template <class Scheme>
  INLINE void pack_bits() const {
    for_my_tiles([&](const Tile& tile, int64 matrix, int64 line, int64 k) {
      uint8* to = place(matrix, line, k);
      UNROLL
      for (int i = 0; i < LINES; ++i, to += planes.pitch)
        if (line + i < lines) *reinterpret_cast<uint32*>(to) = Scheme::word_of(tile, i);
      return true;
    });
  }

  // Refuses every cell that a line with an exponent above the `highest` reaches.
  template <class Scheme>
  INLINE void refuse_outliers(const Refusals& refusals, int highest) const {
    for_my_tiles([&](const Tile& tile, int64, int64 line, int64) {
      uint64 survey = 0;
      UNROLL
      for (int i = 0; i < LINES * DEPTH; ++i)
        survey |= Scheme::survey(tile.at(i / DEPTH, i % DEPTH));
      const bool has_outlier = Scheme::highest_exponent(survey) > highest;
      for (int other = 0; has_outlier && other < (IS_B ? p.m : p.n); other += Refusals::CELL)
        refusals.add(call, 0, IS_B ? other : line, IS_B ? line : other);
      return true;
    });
  }
};

INLINE void report(const Call& call, const Packing& packing, const uint64 (&surveys)[2]) {
  __shared__ uint64 warp_surveys[2][THREADS / 32];
  UNROLL
  for (int side = 0; side < 2; ++side) {
    uint64 seen = surveys[side];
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

// Scheme is a parameter, so that what it has no use for is not compiled.
template <class Scheme, class X, class Y>
INLINE void pack_both(const X& a, const Y& b, const Packing& packing, int pass) {
  constexpr bool PACKS_B = !B_IN_PLACE && !B_SHARES_PLANES;
  const auto both = [&](auto pack) {
    if constexpr (!A_IN_PLACE) pack(a, 0);
    if constexpr (PACKS_B) pack(b, 1);
  };
  if constexpr (PER_PACKED == 8) {
    both([&](const auto& x, int) { x.template pack_bits<Scheme>(); });
  } else if constexpr (GUARDED) {
    const typename Scheme::Cutter cutter{a.call, packing};
    if (packing.round == Scheme::GUARD)
      both([&](const auto& x, int) { x.pack_magnitudes(cutter); });
    else if (!packing.refusals.has_all(a.call))
      both([&](const auto& x, int) { x.pack_residues(cutter, packing.round); });
  } else {
    if (Scheme::HAS_OUTLIERS && !packing.earlier.has_any(a.call)) return;
    int planes[2] = {pass == FIRST_PLANE ? 1 : 8, pass == FIRST_PLANE ? 1 : 8};
    if (pass == REST) {
      const Surveys seen(a.call, packing);
      if constexpr (Scheme::HAS_OUTLIERS) {
        if (Scheme::has_no_outlier(seen, a.p)) return;
        a.template refuse_outliers<Scheme>(packing.refusals, Scheme::share(seen.a, seen.b, a.p));
        b.template refuse_outliers<Scheme>(packing.refusals, Scheme::share(seen.b, seen.a, a.p));
        return;
      }
      if constexpr (MODULI > 0) {
        const typename Scheme::Cutter cutter{packing};
        if (Scheme::are_cheaper(seen))
          return both([&](const auto& x, int) { x.pack_residues(cutter, packing.round); });
        if (packing.round > 0) return;
      }
      planes[0] = Scheme::template planes_needed<A>(seen.a);
      planes[1] = Scheme::template planes_needed<B>(seen.b);
    } else if (Scheme::HAS_OUTLIERS) packing.refusals.clear(a.call);
    uint64 surveys[2] = {};
    both([&](const auto& x, int side) {
      if (pass != REST || planes[side] > 1)
        surveys[side] = x.template pack_planes<Scheme>(planes[side], pass == FIRST_PLANE);
    });
    if (SURVEYED && pass != REST) report(a.call, packing, surveys);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    pack(const __grid_constant__ Call call, const __grid_constant__ Problem p,
         const __grid_constant__ Packing packing, const Pass pass) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  // B is taken from the far end of the grid, so that small operands are packed side by side.
  const int rank = blockIdx.x * THREADS + threadIdx.x;
  const int rank_from_end = (gridDim.x - 1 - blockIdx.x) * THREADS + threadIdx.x;
  const Operand<A, false, A_LINES, A_DEPTH, A_ALONG_K, A_WIDTH, A_UNALIGNED> a = {
      call, p, rows_of_a(call, p, 0), p.a, p.m, packing.a, rank};
  const Operand<B, true, B_LINES, B_DEPTH, B_ALONG_K, B_WIDTH, B_UNALIGNED> b = {
      call, p, cols_of_b(call, p, 0), p.b, p.n, packing.b, rank_from_end};
  pack_both<Scheme>(a, b, packing, pass.which);
}
