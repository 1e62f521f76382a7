// Runs a launch one cluster at a time, with a fiber for each thread.
//
// This is the emulator's own runtime. NVRTC compiles it and the translator makes host code of it,
// as for a kernel but with no checks, so the emulator needs no C++ compiler.
#include "tensor_cores.cuh"

constexpr int LOOPS_A_TURN = 1 << 12, WORK_A_PAUSE = 1 << 19;

// Called before each jump backwards, so that no loop keeps the others, or the host, waiting.
EXPORT void loop(Thread& t, int64 site) {
  if (--t.fuel) return;
  t.fuel = LOOPS_A_TURN, t.site = site, t.machine->work += LOOPS_A_TURN;
  spin(t);
}

// For printf, launches from the device, and whatever ends the kernel. Arguments are in the words.
EXPORT void call_host(Thread& t, int64 site) {
  Launch& launch = t.machine->launch;
  launch.site = site, launch.thread = &t;
  pause(*t.machine, CALLING);
}

EXPORT void exit_thread(Thread& t, int64) {
  Machine& m = *t.machine;
  Warp& warp = *t.warp;
  Block& block = *t.block;
  warp.live &= ~(1u << t.lane), warp.ready |= warp.gathered;
  m.work += LOOPS_A_TURN - t.fuel;
  if (block.leaver < 0 || t.has_stored > block.leaver_had_stored)
    block.leaver = t.id, block.leaver_had_stored = t.has_stored;
  NO_UNROLL
  for (int i = 0; i <= 16; ++i) {
    Barrier& barrier = i < 16 ? block.barriers[i] : m.cluster_barrier;
    if ((barrier.voters || i == 16) && !(warp.live & ~barrier.arrived[warp.id]))
      open_if_full(t, barrier);
  }
  park(t, 0);
}

EXPORT void run_thread(Thread& t) {
  call_kernel(t.machine->launch.kernel, &t);
  exit_thread(t, 0);
}

// A stack that starts `entry` when it is switched to.
inline uint64 new_stack(void* top, uint64 entry) {
  uint64* frame = static_cast<uint64*>(top) - 8;
  *frame = entry;
  return reinterpret_cast<uint64>(frame);
}

__noinline__ void reset(Barrier& barrier, int first_warp, int end_warp) {
  barrier.first_warp = first_warp, barrier.end_warp = end_warp;
  barrier.expected = barrier.votes = barrier.voters = 0;
  NO_UNROLL
  for (int w = first_warp; w < end_warp; ++w) barrier.arrived[w] = barrier.gate.waiters[w] = 0;
}

// Sets three special registers to the coordinates of `index`, and the next three to the sizes.
__noinline__ void set_coordinates(uint64* special, int64 index, const int64 (&sizes)[3]) {
  NO_UNROLL
  for (int axis = 0; axis < 3; index /= sizes[axis++])
    special[axis] = index % sizes[axis], special[3 + axis] = sizes[axis];
}

__noinline__ void start_cluster(Machine& m) {
  Launch& launch = m.launch;
  const int threads = launch.block[0] * launch.block[1] * launch.block[2],
            warps = (threads + 31) / 32;
  m.block_count = launch.cluster[0] * launch.cluster[1] * launch.cluster[2];
  m.agent_count = m.warp_count = m.block_count * warps;
  advance(m), m.cluster_start = m.time, m.has_fenced = m.has_acquired = false;
  if (m.run_count == MOST_RUNS) launch.lost_races = true, --m.run_count;
  m.runs[m.run_count++] = {launch.cluster_index, m.time, 0};
  reset(m.cluster_barrier, 0, m.warp_count);

  uint64 special[SPECIAL_REGISTERS] = {};
  int64 clusters[3];
  for (int axis = 0; axis < 3; ++axis) clusters[axis] = launch.grid[axis] / launch.cluster[axis];
  set_coordinates(special + CLUSTERID_X, launch.cluster_index, clusters);
  special[CLUSTER_NCTARANK] = m.block_count, special[DYNAMIC_SMEM_SIZE] = launch.dynamic_bytes;
  special[PARAMETERS] = launch.parameters, special[POISON] = launch.poison;
  uint8* storage = launch.storage;
  const auto take = [&](int64 size) { return (storage += size) - size; };
  NO_UNROLL
  for (int rank = 0; rank < m.block_count; ++rank) {
    Block& block = m.blocks[rank];
    block.shared = take(launch.shared_bytes * SHARED_STORAGE), block.leaver = -1;
    // Its flags; and at first its cells, where an earlier launch had other things.
    const int64 parts = launch.clusters_done ? 1 : SHARED_STORAGE - 1;
    clear(block.shared + launch.shared_bytes, parts * launch.shared_bytes);
    NO_UNROLL
    for (Barrier& barrier : block.barriers) reset(barrier, rank * warps, (rank + 1) * warps);
  }
  NO_UNROLL
  for (int id = 0; id < 32 * m.warp_count; ++id) {
    const int rank = id / (32 * warps), index = id % (32 * warps);
    Thread& t = m.threads[id];
    Warp& warp = m.warps[id / 32];
    if (id % 32 == 0) {
      warp.id = id / 32, warp.threads = &t, warp.tile_count = 0;
      warp.live = warp.ready = ~0u >> max(0, index + 32 - threads);
      warp.spinning = warp.gathered = warp.polling = 0;
    }
    if (index == 0) {
      set_coordinates(special + CLUSTER_CTAID_X, special[CLUSTER_CTARANK] = rank, launch.cluster);
      for (int axis = 0; axis < 3; ++axis) {
        special[NCTAID_X + axis] = launch.grid[axis];
        special[CTAID_X + axis] =
            special[CLUSTERID_X + axis] * launch.cluster[axis] + special[CLUSTER_CTAID_X + axis];
      }
    }
    set_coordinates(special + TID_X, index, launch.block);
    special[LANEID] = id % 32, special[WARPID] = index / 32;
    for (int i = 0; i < SPECIAL_REGISTERS; ++i) t.special[i] = special[i];
    t.machine = &m, t.warp = &warp, t.block = m.blocks + rank, t.id = id, t.lane = id % 32;
    t.fuel = LOOPS_A_TURN, t.copy_count = 0, t.has_stored = false;
    t.traced = launch.trace && !launch.clusters_done && id < 32 ? 0 : TRACE_LENGTH;
    t.copies = reinterpret_cast<PendingCopy*>(take(COPIES_STORAGE));
    t.local = take(2 * launch.local_bytes);
    clear(t.local + launch.local_bytes, launch.local_bytes);
    t.stack = new_stack(take(launch.stack_bytes) + launch.stack_bytes, launch.thread_entry);
  }
}
static_assert(SHARED_STORAGE == 2 + sizeof(Cell) / 4);
static_assert(COPIES_STORAGE == MOST_COPIES * sizeof(PendingCopy));

// Until all its lanes wait or spin.
__noinline__ void run_warp(Machine& m, Warp& warp, bool backwards) {
  while (warp.ready) {
    Thread& t = warp.threads[backwards ? 31 - __clz(warp.ready) : lowest(warp.ready)];
    switch_stack(&t, &m.scheduler_stack, t.stack);
    if ((m.work += 8) > WORK_A_PAUSE)
      m.launch.site = t.site, m.launch.thread = &t, pause(m, PAUSED);
  }
}

// A warp runs as far ahead as the barriers allow. Odd clusters run backwards, since a read that a
// later one replaces can hide a race in one order that shows in the other.
__noinline__ void run_cluster(Machine& m) {
  const bool backwards = m.launch.clusters_done % 2;
  for (bool goes_on = true; goes_on;) {
    goes_on = false;
    NO_UNROLL
    for (int i = 0; i < m.warp_count; ++i) {
      Warp& warp = m.warps[backwards ? m.warp_count - 1 - i : i];
      warp.ready |= warp.spinning, warp.spinning = 0;
      if (warp.ready) run_warp(m, warp, backwards), goes_on = true;
    }
  }
  bool is_stuck = false;
  NO_UNROLL
  for (int id = 0; id < 32 * m.warp_count; ++id)
    if (m.warps[id / 32].live >> id % 32 & 1)
      is_stuck = true, report(m.threads[id], DEADLOCK, m.threads[id].site);
  if (is_stuck) pause(m, STOPPED);
}

// The host may lengthen `step` to take a sample, which always has the last cluster.
EXPORT void run_launch(Machine& m) {
  Launch& launch = m.launch;
  for (;;) {
    start_cluster(m), run_cluster(m), ++launch.clusters_done;
    if (launch.cluster_index == launch.clusters - 1) pause(m, FINISHED);
    launch.cluster_index = min(launch.cluster_index + launch.step, launch.clusters - 1);
  }
}

// Runs until the next pause, and returns the reason for that.
EXPORT int64 resume(Machine& m, int64 is_new) {
  if (is_new) {
    advance(m), m.launch_start = m.time, m.run_count = 0;
    m.paused_stack = new_stack(m.own_stack + 8192, m.launch.scheduler_entry);
  }
  m.work = 0;
  switch_stack(&m, &m.host_stack, m.paused_stack);
  return m.reason;
}

EXPORT int64 machine_bytes() { return sizeof(Machine); }

// Whether it is time to start again from zeros.
EXPORT int64 is_worn(Machine& m) {
  return m.time > LAST_TIME / 4 || m.page_count > MOST_PAGES / 16;
}
