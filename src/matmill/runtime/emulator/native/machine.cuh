// The emulated card's state. machine.py mirrors the structs down to Launch.
#include "../../integers.cuh"
#include "constants"

// A translated kernel calls these, with its thread and the number of the instruction: its site.
#define EXPORT extern "C" __noinline__
#define NO_UNROLL _Pragma("unroll 1")

// A buffer or a variable. In shared and local memory, `bytes` is an offset in a block's or a
// thread's storage. Each byte has flags, unless `flags` is null.
struct Region {
  uint64 address, size, space, bytes, flags;
};

struct Site {
  int64 region, fault;  // The last of each, which is likely to be the next.
};

// The first of its kind at a pair of sites. Threads are numbered through their cluster.
struct Fault {
  int64 kind, site, other_site, thread, cluster, other_thread, other_cluster;
  int64 address, size, region;
};

struct TracedAccess {
  int64 site, address, size;
};

struct Thread;

struct Launch {
  uint64 kernel, thread_entry, scheduler_entry, parameters;
  int64 grid[3], block[3], cluster[3];
  int64 dynamic_bytes, shared_bytes, local_bytes, stack_bytes, poison, clusters;
  uint8* storage;
  const Region* regions;  // By address.
  int64 region_count;
  Site* sites;
  Fault* faults;
  TracedAccess (*trace)[TRACE_LENGTH];  // For each lane of the first warp, or null.
  // The host may read and change the rest whenever the machine pauses.
  int64 step, cluster_index, clusters_done, fault_count, global_bytes, lost_races, site;
  Thread* thread;
};

// An agent is a warp, or the asynchronous copies that complete on one mbarrier.
// A clock says up to which time each agent's accesses are known to have happened.
using Clock = uint32[MOST_AGENTS];

struct Stamp {
  uint64 time : 30, thread : 13, site : 16, bytes : 4, is_strong : 1;
};

// The accesses to one word that a later one could race with.
struct Cell {
  Stamp write, reads[2];
};

// What threads wait at. Those who pass know all that those who arrived knew.
struct Gate {
  uint32 waiters[MOST_AGENTS];  // Lanes of each warp.
  Clock gathered, released;
};

struct Barrier {
  Gate gate;
  uint32 arrived[MOST_AGENTS];
  int first_warp, end_warp, site, phase;
  int expected;  // Threads; 0 for all that have not exited.
  int votes, voters, last_votes, last_voters;
};

struct Mbarrier {
  Gate gate;
  const uint8* where;
  int expected, pending, bytes, phase;
};

// An operand of wgmma in shared memory.
struct SharedTile {
  uint64 descriptor;
  int first, lines, type, is_mn_major;
};

struct PendingTile {
  SharedTile tile;
  int site, group;
  uint32 time;
};

struct Warp {
  Clock known;
  uint32 live, ready, spinning, gathered, polling;  // Lanes.
  int id, tile_count, tile_group;
  Thread* threads;
  PendingTile tiles[128];
};

struct Block {
  uint8* shared;  // Then its flags, and then its cells.
  Barrier barriers[16];
  int leaver;  // A thread that has exited, or -1.
  bool leaver_had_stored;
};

// A copy that its thread has not yet waited for.
struct PendingCopy {
  uint64 address;
  int size, site, group, flag;
};
constexpr int MOST_COPIES = 256;

struct Machine;

struct Thread {
  uint64 special[SPECIAL_REGISTERS];
  uint64 words[WORDS];  // Operands and results that do not fit in a call.
  Machine* machine;
  Warp* warp;
  Block* block;
  uint8* local;  // Then its flags.
  uint64 stack;
  int id, lane, fuel, site, traced, cluster_phase, copy_count, copy_groups[2];
  uint32 mask;      // Of the lanes that it waits for.
  bool has_stored;  // Since its last barrier.
  PendingCopy* copies;
  uint32 lane_known[32];  // Past its warp's clock, from instructions with a partial mask.
};

struct ClusterRun {
  int64 index;
  uint32 start, fenced;  // Times.
};

struct Page {
  uint64 number;
  Cell* cells;
};

constexpr int PAGE_BYTES = 4096, MOST_PAGES = 1 << 16, MOST_RUNS = 1 << 20;
constexpr int A_PITCH = 256 + 8, B_PITCH = 256 + 8;  // Padded, so that rows share no cache sets.
constexpr uint32 LAST_TIME = (1 << 30) - 1;

// It starts as zeros. Time never goes back, so nothing that is stamped needs clearing.
struct Machine {
  Launch launch;
  uint32 time, launch_start, cluster_start;
  int warp_count, block_count, agent_count, page_count, run_count, work, reason;
  bool has_fenced, has_acquired;
  uint64 host_stack, paused_stack, scheduler_stack;
  Clock fenced;
  alignas(16) uint8 nowhere[64];                           // What a faulty access reaches.
  double a[32][A_PITCH], b[256][B_PITCH], c[32][B_PITCH];  // A tensor core's operands.
  Barrier cluster_barrier;
  Block blocks[MOST_BLOCKS];
  Warp warps[MOST_AGENTS];
  Mbarrier mbarriers[MOST_AGENTS];
  Thread threads[32 * MOST_AGENTS];
  ClusterRun runs[MOST_RUNS];
  Page pages[2 * MOST_PAGES];
  alignas(16) uint64 own_stack[8192];
  Cell cells[MOST_PAGES][PAGE_BYTES / 4];
};

// From jit.py. The first saves this fiber's stack pointer and resumes another.
extern "C" void switch_stack(void* argument, uint64* save, uint64 resume);
extern "C" void call_kernel(uint64 kernel, Thread* thread);

__noinline__ void pause(Machine& m, int reason) {
  m.reason = reason;
  switch_stack(nullptr, &m.paused_stack, m.host_stack);
}

// Records a fault. It returns the record if this is the first, for the caller to add details to.
__noinline__ Fault* report(Thread& t, int kind, int site, int other_site = -1) {
  Launch& launch = t.machine->launch;
  int64& index = launch.sites[site].fault;
  const auto is_it = [&] {
    const Fault& known = launch.faults[index];
    return known.kind == kind && known.site == site && known.other_site == other_site;
  };
  if (index >= launch.fault_count || !is_it()) {
    NO_UNROLL
    for (index = 0; index < launch.fault_count && !is_it();) ++index;
  }
  if (index == MOST_FAULTS || index < launch.fault_count) return nullptr;
  Fault& fault = launch.faults[launch.fault_count++];
  fault = {kind, site, other_site, t.id, launch.cluster_index, -1, launch.cluster_index, 0, 0, -1};
  return &fault;
}

// Ends the launch, for a fault that leaves no way to go on.
inline void stop(Thread& t, int kind, int site) {
  report(t, kind, site);
  pause(*t.machine, STOPPED);
}

inline int lowest(uint32 lanes) { return __popc((lanes & -lanes) - 1); }

__noinline__ void fill(uint8* bytes, int value, uint64 size) {
  NO_UNROLL
  for (uint64 i = 0; i < size; ++i) bytes[i] = value;
}

// Clears whole vectors, which is what the storage comes in.
__noinline__ void clear(uint8* bytes, uint64 size) {
  NO_UNROLL
  for (uint64 i = 0; i < size; i += 16) *reinterpret_cast<uint4*>(bytes + i) = {};
}

__noinline__ void copy(void* to, const void* from, int size) {
  int done = 0;
  NO_UNROLL
  for (; done + 4 <= size; done += 4)  // The host allows any alignment.
    static_cast<uint32*>(to)[done / 4] = static_cast<const uint32*>(from)[done / 4];
  NO_UNROLL
  for (; done < size; ++done) static_cast<uint8*>(to)[done] = static_cast<const uint8*>(from)[done];
}
