// Every access to memory comes here, to be found a region and checked.
#include "races.cuh"

constexpr uint32 EACH = 0x01010101;  // Spreads a flag over a word's bytes.

// Where an address lies on the host.
struct Place {
  uint8 *bytes, *flags;
  Cell* cells;  // Of its word, in shared memory.
  int space;
};

// An address in another block's shared memory has that block's rank, plus one, in its top bits.
constexpr int RANK_SHIFT = 28;
constexpr uint64 SHARED_WINDOW = uint64(SHARED) << WINDOW_SHIFT;

__noinline__ int64 nearest_region(const Launch& launch, uint64 address) {
  int64 low = 0, high = launch.region_count;
  NO_UNROLL
  while (high - low > 1) {
    const int64 middle = (low + high) / 2;
    (launch.regions[middle].address <= address ? low : high) = middle;
  }
  const Region& below = launch.regions[low];
  const int64 past = address - below.address - below.size;
  const bool has_above = high < launch.region_count && past >= 0;
  return has_above && launch.regions[high].address - address < past ? high : low;
}

// `bytes` is null if no region holds all of it.
__forceinline__ Place locate(Thread& t, int64& index, uint64 address, uint64 size) {
  Machine& m = *t.machine;
  const Launch& launch = m.launch;
  Block* block = t.block;
  if (const uint64 rank = (address - SHARED_WINDOW >> RANK_SHIFT) - 1; rank < m.block_count)
    block = m.blocks + rank, address -= rank + 1 << RANK_SHIFT;
  const auto holds = [&] {
    const Region& region = launch.regions[index];
    return address - region.address < region.size && address - region.address + size <= region.size;
  };
  if (!holds() && (index = nearest_region(launch, address), !holds())) return {};
  const Region& region = launch.regions[index];
  const uint64 offset = address - region.address, at = region.bytes + offset;
  if (region.space == LOCAL) return {t.local + at, t.local + launch.local_bytes + at, {}, LOCAL};
  if (region.space == SHARED) {
    uint8* flags = block->shared + launch.shared_bytes;
    Cell* cells = reinterpret_cast<Cell*>(flags + launch.shared_bytes);
    return {block->shared + at, flags + at, cells + at / 4, SHARED};
  }
  uint8* flags = region.flags ? reinterpret_cast<uint8*>(region.flags + offset) : nullptr;
  return {reinterpret_cast<uint8*>(at), flags, {}, int(region.space)};
}

__noinline__ uint8* report_access(Thread& t, int kind, int site, uint64 address, int size,
                                  int other_site = -1) {
  Machine& m = *t.machine;
  if (Fault* fault = report(t, kind, site, other_site))
    fault->address = address, fault->size = size, fault->region = m.launch.sites[site].region;
  fill(m.nowhere, m.launch.poison, sizeof m.nowhere);
  return m.nowhere;
}

// For bytes that were never written, or that a copy has yet to finish with.
__noinline__ void report_flags(Thread& t, int site, uint64 address, int size, uint8* bytes,
                               uint8* flags, Cell* cell, bool reads) {
  NO_UNROLL
  for (int i = 0, told = 0; i < size; ++i) {
    const bool is_early = flags[i] & (reads ? ARRIVING : ARRIVING | LEAVING);
    const bool is_unset = reads && !(flags[i] & INITIALISED);
    if (is_unset) bytes[i] = t.machine->launch.poison;
    if (!(is_early || is_unset) || told++) continue;
    const Cell* word = cell + (address % 4 + i) / 4;
    const int copy = !is_early ? -1 : flags[i] & ARRIVING ? word->write.site : word->reads[0].site;
    report_access(t, is_early ? MISSING_WAIT : UNINITIALISED, site, address + i, size, copy);
  }
}

struct Access {
  bool reads, writes, is_strong;
  const void* value = nullptr;  // What a plain store writes.
  int agent = 0;                // The mbarrier's, for an asynchronous write.
};

// Checks and records an access of up to 64 bytes, and returns the bytes for the caller to use.
__forceinline__ uint8* inlined_access(Thread& t, int site, uint64 address, int size, Access how) {
  Machine& m = *t.machine;
  const Place place = locate(t, m.launch.sites[site].region, address, size);
  if (!place.bytes) return report_access(t, OUT_OF_BOUNDS, site, address, size);
  if (how.writes && place.space == READ_ONLY)
    return report_access(t, CONSTANT_WRITTEN, site, address, size);
  if (place.space == GLOBAL) m.launch.global_bytes += size;
  if (how.writes && place.space != LOCAL) t.has_stored = true;
  const uint32 since = place.space == SHARED ? m.cluster_start : m.launch_start;
  const int skipped = address % 4;
  NO_UNROLL
  for (int at = -skipped; at < size; at += 4) {
    const int first = max(0, -at), end = min(4, size - at);
    const uint32 mask = ~0u >> 8 * (4 - end + first) << 8 * first;
    Cell* cell = place.space == SHARED   ? place.cells + (at + skipped) / 4
                 : place.space == GLOBAL ? global_cell(m, address + at)
                                         : nullptr;
    bool is_early = false;
    if (place.flags) {
      uint32& flags = *reinterpret_cast<uint32*>(place.flags + at);
      const uint32 unset = how.reads ? ~flags & INITIALISED * EACH : 0;
      const uint32 busy = flags & (how.writes ? ARRIVING | LEAVING : ARRIVING) * EACH;
      if ((unset | busy) & mask) {
        const int from = at + first;
        report_flags(t, site, address + from, end - first, place.bytes + from, place.flags + from,
                     cell, !how.writes || unset & mask);
        is_early = busy & mask;
      }
      flags |= (how.reads * READ | how.writes * (WRITTEN | INITIALISED)) * EACH & mask;
    }
    if (!cell || is_early) continue;
    const Stamp now = {m.time, uint32(how.agent ? 32 * how.agent : t.id), uint32(site),
                       15u >> 4 - end + first << first, how.is_strong};
    if (how.writes) {
      const auto word = [&](const void* bytes) {
        return *reinterpret_cast<const uint32*>(static_cast<const uint8*>(bytes) + at);
      };
      const bool changes_nothing = how.value && !((word(how.value) ^ word(place.bytes)) & mask);
      record_write(t, *cell, now, since, address + at + first, changes_nothing);
    } else {
      record_read(t, *cell, now, since, address + at + first);
    }
  }
  return place.bytes;
}

__noinline__ uint8* any_access(Thread& t, int site, uint64 address, int size, bool reads,
                               bool writes, bool is_strong, int agent = 0) {
  return inlined_access(t, site, address, size, {reads, writes, is_strong, nullptr, agent});
}

inline const uint8* read(Thread& t, int site, uint64 address, int size) {
  return any_access(t, site, address, size, true, false, false);
}

inline uint8* write(Thread& t, int site, uint64 address, int size, int agent = 0) {
  return any_access(t, site, address, size, false, true, false, agent);
}

__forceinline__ bool is_aligned(Thread& t, int site, uint64 address, int alignment) {
  if (!(address & alignment - 1)) return true;
  t.machine->launch.sites[site].region = nearest_region(t.machine->launch, address);
  report_access(t, MISALIGNED, site, address, alignment);
  return false;
}

// The host works out coalescing and bank conflicts from what one warp does.
__forceinline__ void trace(Thread& t, int site, uint64 address, int size) {
  if (t.traced < TRACE_LENGTH && address >> WINDOW_SHIFT != LOCAL)
    t.machine->launch.trace[t.lane][t.traced++] = {site, int64(address), size};
}

// Lets the other threads run. The scheduler comes back to this one when none of them can go on.
__noinline__ void spin(Thread& t) {
  t.warp->ready &= ~(1u << t.lane), t.warp->spinning |= 1u << t.lane;
  switch_stack(nullptr, &t.stack, t.machine->scheduler_stack);
}

// Code for debugging keeps its register tiles in local memory, which no other thread can race
// on. So a whole word of it, in the variable that its site reached last, takes a short way.
__forceinline__ uint8* local_word(Thread& t, int site, uint64 address, int size) {
  const Launch& launch = t.machine->launch;
  if (address >> WINDOW_SHIFT != LOCAL || size != 4 || address % 4) return nullptr;
  const Region& region = launch.regions[launch.sites[site].region];
  const uint64 offset = address - region.address;
  return offset < (region.size & ~3ull) ? t.local + region.bytes + offset : nullptr;
}

inline uint32& flags_of(Thread& t, uint8* local) {
  return *reinterpret_cast<uint32*>(local + t.machine->launch.local_bytes);
}

__noinline__ const uint8* any_load(Thread& t, int site, uint64 address, int size) {
  if (!is_aligned(t, site, address, size)) return t.machine->nowhere;
  trace(t, site, address, size);
  if (size != 4) return read(t, site, address, size);
  return inlined_access(t, site, address & ~3ull, 4, {true, false, false});  // With no loop.
}

__noinline__ void any_store(Thread& t, int site, uint64 address, int size) {
  if (!is_aligned(t, site, address, size)) return;
  trace(t, site, address, size);
  copy(inlined_access(t, site, address, size, {false, true, false, t.words}), t.words, size);
}

EXPORT const uint8* load(Thread& t, int64 site, uint64 address, int64 size) {
  uint8* local = local_word(t, site, address, size);
  return local && !(~flags_of(t, local) & INITIALISED * EACH) ? local
                                                              : any_load(t, site, address, size);
}

// Stores the start of the thread's words.
EXPORT void store(Thread& t, int64 site, uint64 address, int64 size) {
  uint8* local = local_word(t, site, address, size);
  if (!local) return any_store(t, site, address, size);
  flags_of(t, local) = INITIALISED * EACH, *reinterpret_cast<uint32*>(local) = t.words[0];
}

// Atomic or volatile. With `takes_turns`, a warp's lanes go in step, and a spinning thread yields.
EXPORT uint8* strong_access(Thread& t, int64 site, uint64 address, int64 size, int64 reads,
                            int64 writes, int64 takes_turns) {
  if (takes_turns) t.site = site, spin(t);
  if (!is_aligned(t, site, address, size)) return t.machine->nowhere;
  if (reads) acquire(t);
  return any_access(t, site, address, size, reads, writes, true);
}

EXPORT void use_unset_register(Thread& t, int64 site) { report(t, UNINITIALISED, site); }

// For the host, which reads printf's arguments.
EXPORT const uint8* peek(Thread& t, uint64 address, int64 size) {
  int64 index = 0;
  return locate(t, index, address, size).bytes;
}
