// Asynchronous copies: cp.async and TMA.
//
// The bytes move at once, so that a missing wait gives one finding and not a wrong result too. But
// they are flagged, or stamped as another agent's, until the wait.
#include "barriers.cuh"
#include "tensor_map.cuh"

// Sets or clears a copy's flag. Its access counts as made now, by `thread`.
__noinline__ void mark(Thread& t, const PendingCopy& copy, bool is_pending, int thread) {
  Machine& m = *t.machine;
  const Place place = locate(t, m.launch.sites[copy.site].region, copy.address, copy.size);
  const Stamp now = {m.time, uint32(thread), uint32(copy.site), 15, false};
  NO_UNROLL
  for (int i = 0; place.space == SHARED && i < copy.size / 4; ++i) {
    uint32& flags = reinterpret_cast<uint32*>(place.flags)[i];
    flags = flags & ~(copy.flag * EACH) | is_pending * copy.flag * EACH;
    (copy.flag == ARRIVING ? place.cells[i].write : place.cells[i].reads[0]) = now;
  }
}

// Ends this thread's copies with `flag` in the groups before `group`.
__noinline__ void retire(Thread& t, int flag, int group, int thread) {
  int kept = 0;
  NO_UNROLL
  for (int i = 0; i < t.copy_count; ++i) {
    const PendingCopy copy = t.copies[i];
    if (copy.flag == flag && copy.group < group) mark(t, copy, false, thread);
    else t.copies[kept++] = copy;
  }
  t.copy_count = kept;
}

inline int& open_group(Thread& t, int flag) { return t.copy_groups[flag == LEAVING]; }

__noinline__ void start(Thread& t, int site, uint64 address, int size, int flag) {
  if (t.copy_count == MOST_COPIES) return;  // It then counts as done at once.
  mark(t, t.copies[t.copy_count++] = {address, size, site, open_group(t, flag), flag}, true, t.id);
}

EXPORT void commit_copies(Thread& t, int64, int64 flag) { ++open_group(t, flag); }

EXPORT void wait_for_copies(Thread& t, int64, int64 flag, int64 newest_left) {
  retire(t, flag, open_group(t, flag) - newest_left, t.id);
}

// Its source is the next site, as for every copy. Bytes past `valid` arrive as zeros.
EXPORT void cp_async(Thread& t, int64 site, uint64 to, uint64 from, int64 size, int64 valid) {
  if (!is_aligned(t, site, to, size) || (valid && !is_aligned(t, site + 1, from, size))) return;
  uint4 bytes = {};
  valid = min(valid, size);
  if (valid) trace(t, site + 1, from, valid), copy(&bytes, read(t, site + 1, from, valid), valid);
  copy(write(t, site, to, size), &bytes, size);
  start(t, site, to, size, ARRIVING);
}

inline int agent_of(Machine& m, const Mbarrier& barrier) { return &barrier - m.mbarriers; }

__noinline__ void complete_on(Machine& m, Mbarrier& barrier, int bytes, int arrivals) {
  barrier.gate.gathered[agent_of(m, barrier)] = advance(m);
  barrier.bytes -= bytes, barrier.pending -= arrivals;
  flip_if_complete(m, barrier);
}

EXPORT void cp_async_arrive(Thread& t, int64 site, uint64 address, int64 arrivals) {
  Mbarrier& barrier = mbarrier_at(t, site, address);
  retire(t, ARRIVING, open_group(t, ARRIVING) + 1, 32 * agent_of(*t.machine, barrier));
  complete_on(*t.machine, barrier, 0, arrivals);
}

inline uint64 swizzled(uint64 address, int swizzle_bytes) {
  return address ^ (address >> 7 & swizzle_bytes / 16 - 1) << 4;
}

// Moves the box at the coordinates in the thread's words, to shared memory if there is an `agent`
// and else from it. Returns its size.
__noinline__ int move_box(Thread& t, int site, const EmulatedTensorMap& map, uint64 shared,
                          int agent) {
  const int64 element = map.strides[0], row_bytes = map.box[0] * element;
  const int size = row_bytes * map.box[1] * map.box[2] * map.box[3] * map.box[4];
  NO_UNROLL
  for (int at = 0; at < size; at += 16) {
    const int64 start = int(t.words[0]) * element + at % row_bytes;
    int64 first = max(0ll, -start), end = min(16ll, map.shape[0] * element - start);
    uint64 global = map.address + start;
    NO_UNROLL
    for (int axis = 1, row = at / row_bytes; axis < 5; row /= map.box[axis++]) {
      const uint32 index = t.words[axis] + row % map.box[axis];
      global += index * map.strides[axis];
      if (index >= map.shape[axis]) end = 0;
    }
    const uint64 vector = swizzled(shared + at, map.swizzle_bytes);
    const int valid = end - first;
    uint4 piece = {};
    uint8* bytes = reinterpret_cast<uint8*>(&piece);
    if (agent) {
      if (valid > 0) copy(bytes + first, read(t, site + 1, global + first, valid), valid);
      copy(write(t, site, vector, 16, agent), bytes, 16);
    } else if (valid > 0) {
      copy(bytes, read(t, site + 1, vector + first, valid), valid);
      copy(write(t, site, global + first, valid), bytes, valid);
    }
  }
  return size;
}

// With no tensor map, `global` is the address of `size` plain bytes.
__noinline__ bool describe(Thread& t, int site, EmulatedTensorMap& map, uint64 shared,
                           uint64 global, uint32 size) {
  if (size) {
    map = {global, {1}, {size, 1, 1, 1, 1}, {size, 1, 1, 1, 1}, 16};
    NO_UNROLL
    for (int axis = 0; axis < 5; ++axis) t.words[axis] = 0;
    return is_aligned(t, site, shared | size, 16) && is_aligned(t, site, global, 16);
  }
  NO_UNROLL
  for (int at = 0; at < sizeof map; at += 16)
    copy(reinterpret_cast<uint8*>(&map) + at, read(t, site, global + at, 16),
         min(16, int(sizeof map) - at));
  if (map.box[0] - 1 >= 256 || map.strides[0] - 1 >= 8) stop(t, UNSET_TENSOR_MAP, site);
  return is_aligned(t, site, shared, 128) && is_aligned(t, site, map.address, 16);
}

EXPORT uint64 in_block(Thread&, int64, uint64 address, uint64 rank) {
  return address & ~(15ull << RANK_SHIFT) | rank + 1 << RANK_SHIFT;
}

// To each of the `blocks` of the cluster, or where `to` says if there are none.
EXPORT void tma_load(Thread& t, int64 site, uint64 to, uint64 from, int64 size, uint64 mbarrier,
                     uint64 blocks) {
  Machine& m = *t.machine;
  EmulatedTensorMap map;
  if (!describe(t, site, map, to, from, size)) return;
  NO_UNROLL
  do {
    const auto there = [&](uint64 x) { return blocks ? in_block(t, site, x, lowest(blocks)) : x; };
    Mbarrier& barrier = mbarrier_at(t, site, there(mbarrier));
    complete_on(m, barrier, move_box(t, site, map, there(to), agent_of(m, barrier)), 0);
  } while (blocks && (blocks &= blocks - 1));
}

EXPORT void tma_store(Thread& t, int64 site, uint64 to, uint64 from, int64 size) {
  EmulatedTensorMap map;
  if (describe(t, site, map, from, to, size))
    start(t, site + 1, from, move_box(t, site, map, from, 0), LEAVING);
}
