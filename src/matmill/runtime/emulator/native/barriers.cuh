// How threads wait for each other: in a warp, a block or a cluster, and at an mbarrier.
#include "memory.cuh"

// Until another thread makes this one ready.
__noinline__ void park(Thread& t, int site) {
  t.site = site, t.warp->ready &= ~(1u << t.lane);
  switch_stack(nullptr, &t.stack, t.machine->scheduler_stack);
}

inline void wait_at(Thread& t, int site, Gate& gate) {
  gate.waiters[t.warp->id] |= 1u << t.lane;
  park(t, site);
}

__noinline__ void open(Machine& m, Gate& gate) {
  join(m, gate.released, gate.gathered);
  NO_UNROLL
  for (int w = 0; w < m.warp_count; ++w) {
    if (!gate.waiters[w]) continue;
    join(m, m.warps[w].known, gate.released);
    m.warps[w].ready |= gate.waiters[w], gate.waiters[w] = 0;
  }
}

__noinline__ void order_lanes(Thread& t, uint32 lanes) {
  Warp& warp = *t.warp;
  const uint32 time = advance(*t.machine);
  if (lanes == warp.live) return void(warp.known[warp.id] = time);
  NO_UNROLL
  for (uint32 i = lanes; i; i &= i - 1) {
    NO_UNROLL
    for (uint32 j = lanes; j; j &= j - 1) warp.threads[lowest(i)].lane_known[lowest(j)] = time;
  }
}

// Waits for the lanes of `mask` that have not exited. The last to come gets them, and may work for
// them all before they go on. The others get 0.
__noinline__ uint32 gather(Thread& t, int site, uint32 mask) {
  Warp& warp = *t.warp;
  const uint32 me = 1u << t.lane;
  if (!(mask & me)) report(t, LANE_NOT_IN_MASK, site), mask |= me;
  t.mask = mask, t.site = site, warp.gathered |= me;
  while (warp.gathered & me) {  // A lane that exits wakes the others, to count again.
    const uint32 lanes = mask & warp.live;
    bool is_whole = !(lanes & ~warp.gathered);
    NO_UNROLL
    for (uint32 i = lanes; i && is_whole; i &= i - 1)
      is_whole = (warp.threads[lowest(i)].mask & warp.live) == lanes;
    if (is_whole) {
      warp.gathered &= ~lanes, warp.ready |= lanes;
      order_lanes(t, lanes);
      return lanes;
    }
    park(t, site);
  }
  return 0;
}

// For an instruction that all 32 lanes must execute together.
__noinline__ bool is_last_of_warp(Thread& t, int site) {
  const uint32 lanes = gather(t, site, ~0u);
  if (!lanes) return false;
  bool is_whole = lanes == ~0u;
  NO_UNROLL
  for (int lane = 0; lane < 32 && is_whole; ++lane) is_whole = t.warp->threads[lane].site == site;
  if (!is_whole) stop(t, PARTIAL_WARP, site);
  return true;
}

EXPORT void sync_warp(Thread& t, int64 site, uint64 mask) { gather(t, site, mask); }

// Each lane of `mask` offers a value and asks a question. The last to come answers them all, since
// the first to leave may offer again before the others have run. The second word gets the lanes.
template <class Answer>
uint64 exchange(Thread& t, int site, uint32 mask, uint64 value, uint64 question, Answer answer) {
  t.words[0] = value, t.words[2] = question;
  const uint32 lanes = gather(t, site, mask);
  NO_UNROLL
  for (uint32 i = lanes; i; i &= i - 1) {
    Thread& other = t.warp->threads[lowest(i)];
    other.words[1] = lanes, other.words[2] = answer(lanes, other.words[2]);
  }
  return t.words[2];
}

uint64 offer_of(Thread& t, int lane) { return t.warp->threads[lane].words[0]; }

EXPORT uint64 shuffle(Thread& t, int64 site, uint64 mask, uint64 value, uint64 source) {
  value = exchange(t, site, mask, value, source, [&](uint32 lanes, uint64 lane) {
    return lanes >> lane & 1 ? offer_of(t, lane) : t.machine->launch.poison;
  });
  if (!(t.words[1] >> source & 1)) report(t, ABSENT_LANE, site);
  return value;
}

// The lanes whose value is `wanted`.
EXPORT uint64 match(Thread& t, int64 site, uint64 mask, uint64 value, uint64 wanted) {
  return exchange(t, site, mask, value, wanted, [&](uint32 lanes, uint64 sought) {
    uint32 found = 0;
    NO_UNROLL
    for (uint32 i = lanes; i; i &= i - 1)
      if (offer_of(t, lowest(i)) == sought) found |= i & -i;
    return found;
  });
}

EXPORT int64 reduce(Thread& t, int64 site, uint64 mask, int64 value, int64 operation) {
  return exchange(t, site, mask, value, 0, [&](uint32 lanes, uint64) {
    int64 total = offer_of(t, lowest(lanes));
    NO_UNROLL
    for (uint32 i = lanes & (lanes - 1); i; i &= i - 1) {
      const int64 x = offer_of(t, lowest(i));
      total = operation == ADD   ? total + x
              : operation == MIN ? min(total, x)
              : operation == MAX ? max(total, x)
              : operation == AND ? total & x
              : operation == OR  ? total | x
                                 : total ^ x;
    }
    return total;
  });
}

// The lanes that come to this instruction before any of them can go further.
EXPORT uint64 active_mask(Thread& t, int64 site) {
  Warp& warp = *t.warp;
  t.site = site, warp.polling |= 1u << t.lane;
  spin(t);
  if (warp.polling >> t.lane & 1) {
    uint32 lanes = 0;
    NO_UNROLL
    for (uint32 i = warp.polling; i; i &= i - 1)
      if (warp.threads[lowest(i)].site == site) lanes |= i & -i;
    NO_UNROLL
    for (uint32 i = lanes; i; i &= i - 1) warp.threads[lowest(i)].mask = lanes;
    warp.polling &= ~lanes;
  }
  return t.mask;
}

// The hardware counts a warp as 32 threads, once all its lanes have come or exited.
__noinline__ void open_if_full(Thread& t, Barrier& barrier) {
  Machine& m = *t.machine;
  int come = 0, missing = 0;
  NO_UNROLL
  for (int w = barrier.first_warp; w < barrier.end_warp; ++w)
    if (const uint32 live = m.warps[w].live) ++(live & ~barrier.arrived[w] ? missing : come);
  if (!come || (barrier.expected ? 32 * come < barrier.expected : missing)) return;
  if (!barrier.expected && &barrier != &m.cluster_barrier && t.block->leaver >= 0) {
    const int kind = t.block->leaver_had_stored ? SKIPPED_BARRIER : EARLY_EXIT;
    if (Fault* fault = report(t, kind, barrier.site)) fault->other_thread = t.block->leaver;
  }
  NO_UNROLL
  for (int w = barrier.first_warp; w < barrier.end_warp; ++w) barrier.arrived[w] = 0;
  barrier.last_votes = barrier.votes, barrier.last_voters = barrier.voters;
  barrier.votes = barrier.voters = 0, ++barrier.phase;
  open(m, barrier.gate);
}

__noinline__ void arrive(Thread& t, int site, Barrier& barrier) {
  barrier.site = site, t.has_stored = false;
  publish(t, barrier.gate.gathered);
  if ((barrier.arrived[t.warp->id] |= 1u << t.lane) == t.warp->live) open_if_full(t, barrier);
}

inline void wait_for_phase(Thread& t, int site, Barrier& barrier, int phase) {
  if (barrier.phase == phase) wait_at(t, site, barrier.gate);
  else join(*t.machine, t.warp->known, barrier.gate.released);
}

// Returns how many threads voted true, and leaves how many voted in the first word.
EXPORT int64 sync_block(Thread& t, int64 site, uint64 name, int64 threads, int64 waits,
                        int64 is_aligned, int64 vote) {
  Barrier& barrier = t.block->barriers[name % 16];
  if (const uint32 before = barrier.gate.waiters[t.warp->id]; before && is_aligned) {
    const Thread& other = t.warp->threads[lowest(before)];
    if (other.site != site)
      if (Fault* fault = report(t, DIVERGENT_BARRIER, site, other.site))
        fault->other_thread = other.id;
  }
  const int phase = barrier.phase;
  barrier.expected = threads, barrier.votes += vote, ++barrier.voters;
  arrive(t, site, barrier);
  if (waits) wait_for_phase(t, site, barrier, phase);
  t.words[0] = barrier.last_voters;
  return barrier.last_votes;
}

EXPORT void cluster_arrive(Thread& t, int64 site) {
  t.cluster_phase = t.machine->cluster_barrier.phase;
  arrive(t, site, t.machine->cluster_barrier);
}

EXPORT void cluster_wait(Thread& t, int64 site) {
  wait_for_phase(t, site, t.machine->cluster_barrier, t.cluster_phase);
}

// An mbarrier's state is kept here, under the place of its eight bytes.
__noinline__ int mbarrier_index(Machine& m, const uint8* where) {
  int index = m.warp_count;
  NO_UNROLL
  while (index < m.agent_count && m.mbarriers[index].where != where) ++index;
  return index;
}

EXPORT void mbarrier_init(Thread& t, int64 site, uint64 address, int64 count) {
  Machine& m = *t.machine;
  const uint8* where = write(t, site, address, 8);
  const int index = mbarrier_index(m, where);
  if (index == MOST_AGENTS) stop(t, TOO_MANY_MBARRIERS, site);
  m.agent_count += index == m.agent_count;
  Mbarrier& barrier = m.mbarriers[index];
  barrier.where = where, barrier.expected = barrier.pending = count;
  barrier.bytes = barrier.phase = 0;
  clear(reinterpret_cast<uint8*>(barrier.gate.waiters), sizeof barrier.gate.waiters);
}

__noinline__ Mbarrier& mbarrier_at(Thread& t, int site, uint64 address) {
  Machine& m = *t.machine;
  const int index = mbarrier_index(m, any_access(t, site, address, 8, true, false, true));
  if (index == m.agent_count) stop(t, UNSET_MBARRIER, site);
  return m.mbarriers[index];
}

inline void flip_if_complete(Machine& m, Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.expected, ++barrier.phase;
  open(m, barrier.gate);
}

// Expects `bytes` more, and arrives `count` times. Returns the phase, as the state to wait on.
EXPORT int64 mbarrier_arrive(Thread& t, int64 site, uint64 address, int64 count, int64 bytes,
                             int64 drops) {
  Mbarrier& barrier = mbarrier_at(t, site, address);
  const int phase = barrier.phase;
  barrier.bytes += bytes, barrier.pending -= count, barrier.expected -= drops * count;
  if (count) publish(t, barrier.gate.gathered);
  flip_if_complete(*t.machine, barrier);
  return phase;
}

// Whether the phase of this parity is over.
EXPORT int64 mbarrier_wait(Thread& t, int64 site, uint64 address, int64 parity, int64 blocks) {
  Mbarrier& barrier = mbarrier_at(t, site, address);
  if ((barrier.phase ^ parity) & 1)
    return join(*t.machine, t.warp->known, barrier.gate.released), 1;
  if (blocks) wait_at(t, site, barrier.gate);
  else t.site = site, spin(t);
  return blocks;
}
