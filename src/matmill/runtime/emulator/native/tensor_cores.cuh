// mma.sync, wmma and wgmma, and the instructions that load their fragments.
//
// The last lane to arrive unpacks the warp's operands into doubles, multiplies, and deals out the
// result. A lane's words hold its registers of C, then of A, then of B.
#include "copies.cuh"
#include "numbers.cuh"

inline int stored_bits(int type) { return type == TF32 ? 32 : bits_of(type); }
inline int per_register(int type) { return max(1, 32 >> lowest(stored_bits(type))); }

// Writes out the numbers in one register.
__noinline__ void unpack(double* to, int pitch, uint64 bits, int type) {
  NO_UNROLL
  for (int shift = 0; shift < 32; shift += stored_bits(type), to += pitch)
    *to = widened(bits >> shift, type);
}

// Tensor cores truncate as they add to a float32, though here only once. Integers wrap.
inline void set_element(uint64* words, int index, int type, double value) {
  if (type == F16) reinterpret_cast<uint16*>(words + index / 2)[index % 2] = narrow(value, F16, RN);
  else if (type == F64) words[index] = __double_as_longlong(value);
  else words[index] = type == F32 ? narrow(value, F32, RZ) : int64(value);
}

// c += a @ b, in the machine's matrices. Eight sums at a time stay in registers.
__noinline__ void multiply(Machine& machine, int m, int n, int k) {
  NO_UNROLL
  for (int tile = 0; tile < m * n / 8; ++tile) {
    const int row = tile & m - 1, col = (tile >> lowest(m)) * 8;
    double sums[8];
    for (int j = 0; j < 8; ++j) sums[j] = machine.c[row][col + j];
    NO_UNROLL
    for (int i = 0; i < k; ++i)
      for (int j = 0; j < 8; ++j) sums[j] = fma(machine.a[row][i], machine.b[i][col + j], sums[j]);
    for (int j = 0; j < 8; ++j) machine.c[row][col + j] = sums[j];
  }
}

// Where a lane's element lies in an operand of `lines` rows or columns, and `depth` along K.
struct Position {
  int line, depth;
};

// The PTX manual's layout for A and B: groups of 8 lines, and a register from each of 4 lanes.
// This is where the first number of a lane's register lies.
inline Position operand_position(int lane, int word, int lines, int type) {
  const int groups = lines / 8;
  return {(word & groups - 1) * 8 + lane / 4,
          ((word >> lowest(groups)) * 4 + lane % 4) * per_register(type)};
}

// And for accumulators, where `depth` is the column. It is the same whatever their type.
inline Position accumulator_position(int lane, int index, int rows) {
  const int groups = rows / 8;
  return {(index / 2 & groups - 1) * 8 + lane / 4,
          (index / 2 >> lowest(groups)) * 8 + lane % 4 * 2 + index % 2};
}

__noinline__ void unpack_operand(Warp& warp, double* to, int line_pitch, int depth_pitch,
                                 int first_word, int lines, int k, int type) {
  NO_UNROLL
  for (uint32 i = 0; i < lines * k >> lowest(per_register(type)); ++i) {
    const Position at = operand_position(i % 32, i / 32, lines, type);
    unpack(to + at.line * line_pitch + at.depth * depth_pitch, depth_pitch,
           warp.threads[i % 32].words[first_word + i / 32], type);
  }
}

// Adds the product of the machine's A and B to the warp's accumulators, if it `keeps` them.
__noinline__ void accumulate(Thread& t, int m, int n, int k, int c_type, int d_type, bool keeps) {
  Machine& machine = *t.machine;
  const int each = per_register(c_type);
  NO_UNROLL
  for (uint32 i = 0; i < m * n >> each - 1; ++i) {
    const Position at = accumulator_position(i % 32, i / 32 * each, m);
    unpack(&machine.c[at.line][at.depth], 1, keeps * t.warp->threads[i % 32].words[i / 32], c_type);
  }
  multiply(machine, m, n, k);
  NO_UNROLL
  for (uint32 i = 0; i < m * n; ++i) {
    const Position at = accumulator_position(i % 32, i / 32, m);
    set_element(t.warp->threads[i % 32].words, i / 32, d_type, machine.c[at.line][at.depth]);
  }
}

// wmma's fragments are opaque, so they are given mma's layout.
EXPORT void mma(Thread& t, int64 site, int64 m, int64 n, int64 k, int64 a_type, int64 b_type,
                int64 c_type, int64 d_type, int64 a_word, int64 b_word) {
  if (!is_last_of_warp(t, site)) return;
  unpack_operand(*t.warp, *t.machine->a, A_PITCH, 1, a_word, m, k, a_type);
  unpack_operand(*t.warp, *t.machine->b, 1, B_PITCH, b_word, n, k, b_type);
  accumulate(t, m, n, k, c_type, d_type, true);
}

// Each lane gives the address and the stride in its last two words. Lines lie along memory's rows
// unless it `is_across`. A fragment with `count` elements to spare repeats them.
EXPORT void wmma_move(Thread& t, int64 site, int64 lines, int64 depth, int64 type, int64 count,
                      int64 is_accumulator, int64 is_across, int64 stores) {
  if (!is_last_of_warp(t, site)) return;
  const int size = stored_bits(type) / 8, each = per_register(type);
  const uint64 address = t.words[WORDS - 2], pitch = t.words[WORDS - 1] * size;
  if (!is_aligned(t, site, address, 16) || !is_aligned(t, site, address + pitch, 16)) return;
  NO_UNROLL
  for (int i = 0; i < 32 * count; ++i) {
    Thread& owner = t.warp->threads[i % 32];
    const int index = i / 32, own = index & lines * depth / 32 - 1, within = index & each - 1;
    Position at = is_accumulator ? accumulator_position(owner.lane, own, lines)
                                 : operand_position(owner.lane, own >> lowest(each), lines, type);
    if (!is_accumulator) at.depth += within;
    const uint64 there = address + (is_across ? at.depth * pitch + at.line * size
                                              : at.line * pitch + at.depth * size);
    uint8* here = reinterpret_cast<uint8*>(owner.words + (index >> lowest(each))) + within * size;
    if (stores) copy(write(owner, site, there, size), here, size);
    else copy(here, read(owner, site, there, size), size);
  }
  order_lanes(t, ~0u);
}

// ldmatrix and stmatrix. Lane 8i + r gives the address of row r of matrix i, in its last word.
EXPORT void move_matrices(Thread& t, int64 site, int64 count, int64 is_transposed, int64 stores) {
  if (!is_last_of_warp(t, site)) return;
  Thread* lanes = t.warp->threads;
  NO_UNROLL
  for (int i = 0; i < 8 * count; ++i) {
    const uint64 address = lanes[i].words[WORDS - 1];
    if (!is_aligned(lanes[i], site, address, 16)) continue;
    trace(lanes[i], site, address, 16);
    auto* row =
        reinterpret_cast<uint16*>(any_access(lanes[i], site, address, 16, !stores, stores, false));
    NO_UNROLL
    for (int col = 0; col < 8; ++col) {
      const int index = is_transposed ? 8 * col + i % 8 : i % 8 * 8 + col;
      uint16& half = reinterpret_cast<uint16*>(lanes[index / 2].words + i / 8)[index % 2];
      if (stores) row[col] = half;
      else half = row[col];
    }
  }
  order_lanes(t, ~0u);
}

// Reads 32 bytes of K for each of a tile's lines, into `to` if there is one. They must not have
// been written `since` some time.
__noinline__ void read_tile(Thread& t, int site, const SharedTile& tile, uint32 since, double* to,
                            int line_pitch, int depth_pitch) {
  const auto field = [&](int shift) { return (tile.descriptor >> shift & 0x3fff) << 4; };
  const int mode = tile.descriptor >> 62, width = mode ? 256 >> mode : 16;
  const int leading = field(16), stride = field(32), each = per_register(tile.type);
  const int step = tile.is_mn_major ? line_pitch : depth_pitch;
  NO_UNROLL
  for (int vector = 0; vector < 2 * tile.lines; ++vector) {
    int line = vector / 2, depth = vector % 2 * 4 * each, offset;
    if (tile.is_mn_major) {
      line = vector / 16 * 8, depth = vector % 16;
      const int byte = 2 * (tile.first + line);
      offset = byte % width + byte / width * (mode ? leading : stride) + depth % 8 * width +
               depth / 8 * (mode ? stride : leading);
    } else {
      const int row = tile.first + line;
      offset = row % 8 * width + row / 8 * stride + vector % 2 * (mode ? 16 : leading);
    }
    const uint64 address = SHARED_WINDOW + swizzled(field(0) + offset, width);
    const uint8* bytes = read(t, site, address, 16);
    const Cell* cell = locate(t, t.machine->launch.sites[site].region, address, 16).cells;
    if (cell && cell->write.time >= since)
      report_access(t, OVERWRITTEN, site, address, 16, cell->write.site);
    NO_UNROLL
    for (int i = 0; to && i < 4; ++i)
      unpack(to + line * line_pitch + depth * depth_pitch + i * each * step, step,
             reinterpret_cast<const uint32*>(bytes)[i], tile.type);
  }
}

__noinline__ void start_tile(Thread& t, int site, SharedTile tile, double* to, int line_pitch,
                             int depth_pitch) {
  Warp& warp = *t.warp;
  read_tile(t, site, tile, LAST_TIME + 1, to, line_pitch, depth_pitch);
  if (warp.tile_count < 128)
    warp.tiles[warp.tile_count++] = {tile, site, warp.tile_group, t.machine->time};
}

// One warp's 16 rows. With `a_word`, A is in registers from there on. `transposes` has a bit for
// each operand that is MN-major.
EXPORT void wgmma(Thread& t, int64 site, int64 n, int64 k, int64 a_type, int64 b_type, int64 d_type,
                  uint64 a, uint64 b, int64 a_word, int64 transposes, int64 keeps) {
  if (!is_last_of_warp(t, site)) return;
  Machine& m = *t.machine;
  const int first = (t.warp->id - t.block->barriers[0].first_warp) % 4 * 16;
  if (a_word) unpack_operand(*t.warp, *m.a, A_PITCH, 1, a_word, 16, k, a_type);
  else start_tile(t, site, {a, first, 16, int(a_type), int(transposes & 1)}, *m.a, A_PITCH, 1);
  start_tile(t, site, {b, 0, int(n), int(b_type), int(transposes & 2)}, *m.b, 1, B_PITCH);
  accumulate(t, 16, n, k, d_type, d_type, keeps);
}

EXPORT void wgmma_commit(Thread& t, int64 site) {
  if (is_last_of_warp(t, site)) ++t.warp->tile_group;
}

// The tiles are read again, as the hardware may have done until now.
EXPORT void wgmma_wait(Thread& t, int64 site, int64 newest_left) {
  if (!is_last_of_warp(t, site)) return;
  Warp& warp = *t.warp;
  int kept = 0;
  NO_UNROLL
  for (int i = 0; i < warp.tile_count; ++i) {
    const PendingTile pending = warp.tiles[i];
    if (pending.group >= warp.tile_group - newest_left) warp.tiles[kept++] = pending;
    else read_tile(t, pending.site, pending.tile, pending.time, nullptr, 0, 0);
  }
  warp.tile_count = kept;
  order_lanes(t, ~0u);
}
