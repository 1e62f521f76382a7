// Races, from what has happened before what. The order in which threads run plays no part.
//
// Every word remembers its last write and two reads. An access races with one of those unless a
// chain of barriers has put that in its warp's clock.
#include "machine.cuh"

// Returns the time up to which accesses have been made, and starts the next.
inline uint32 advance(Machine& m) {
  if (m.time == LAST_TIME) return m.launch.lost_races = true, m.time;
  return m.time++;
}

__noinline__ void join(const Machine& m, Clock& into, const Clock& other) {
  NO_UNROLL
  for (int i = 0; i < m.agent_count; ++i) into[i] = max(into[i], other[i]);
}

inline void publish(Thread& t, Clock& into) {
  join(*t.machine, into, t.warp->known);
  into[t.warp->id] = advance(*t.machine);
}

// A fence and a later atomic or volatile read order what is round them. Which flag was read is
// not followed, so a wrong protocol may pass, but a right one never fails.
EXPORT void fence(Thread& t, int64) {
  Machine& m = *t.machine;
  publish(t, m.fenced);
  m.has_fenced = true, m.runs[m.run_count - 1].fenced = m.fenced[t.warp->id];
}

inline void acquire(Thread& t) {
  Machine& m = *t.machine;
  m.has_acquired = true;
  if (m.has_fenced) join(m, t.warp->known, m.fenced);
}

// The cells of global memory, a page at a time. Null once they have run out.
inline Cell* global_cell(Machine& m, uint64 address) {
  const uint64 number = address / PAGE_BYTES + 1;
  uint32 slot = number * 0x9e3779b97f4a7c15 >> 40;
  NO_UNROLL
  for (;; ++slot) {
    Page& page = m.pages[slot % (2 * MOST_PAGES)];
    if (!page.number) {
      if (m.page_count == MOST_PAGES) return m.launch.lost_races = true, nullptr;
      page = {number, m.cells[m.page_count++]};
    }
    if (page.number == number) return page.cells + address % PAGE_BYTES / 4;
  }
}

// Stamps before `since` are of an earlier launch, or of a block that had this shared memory.
__forceinline__ bool has_happened(const Thread& t, Stamp stamp, uint32 since) {
  const uint32 time = stamp.time, thread = stamp.thread;
  if (time < t.machine->cluster_start) return time < since;
  if (thread == t.id || time <= t.warp->known[thread / 32]) return true;
  return thread / 32 == t.warp->id && time <= t.lane_known[thread % 32];
}

__forceinline__ bool conflicts(const Thread& t, Stamp earlier, Stamp now, uint32 since) {
  return earlier.time >= since && earlier.bytes & now.bytes &&
         !(earlier.is_strong && now.is_strong) && !has_happened(t, earlier, since);
}

__noinline__ void report_race(Thread& t, Stamp earlier, int site, uint64 address) {
  Machine& m = *t.machine;
  int low = 0, high = m.run_count;
  NO_UNROLL
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (m.runs[middle].start <= earlier.time ? low : high) = middle;
  }
  const ClusterRun& run = m.runs[low];
  const bool is_ours = earlier.time >= m.cluster_start;
  if (m.launch.lost_races || (!is_ours && m.has_acquired && earlier.time <= run.fenced)) return;
  const bool is_copy = earlier.thread / 32 >= m.warp_count;
  if (Fault* fault = report(t, is_copy ? MISSING_WAIT : RACE, site, earlier.site)) {
    fault->other_thread = is_copy ? -1 : int(earlier.thread), fault->other_cluster = run.index;
    fault->address = address, fault->region = m.launch.sites[site].region;
  }
}

__forceinline__ void record_read(Thread& t, Cell& cell, Stamp now, uint32 since, uint64 address) {
  if (conflicts(t, cell.write, now, since)) report_race(t, cell.write, now.site, address);
  // Of two reads that are not ordered, a writer may have waited for only one.
  cell.reads[!has_happened(t, cell.reads[0], since)] = now;
}

// Threads that all write the same value do no harm.
__forceinline__ void record_write(Thread& t, Cell& cell, Stamp now, uint32 since, uint64 address,
                                  bool changes_nothing) {
  if (conflicts(t, cell.write, now, since)) {
    if (!changes_nothing) report_race(t, cell.write, now.site, address);
  } else {
    for (const Stamp read : cell.reads)
      if (conflicts(t, read, now, since)) report_race(t, read, now.site, address);
  }
  // A later atomic does not race with this one, but may with the plain write that it replaces.
  if (now.is_strong && !cell.write.is_strong && cell.write.time >= since)
    cell.reads[1] = cell.write;
  cell.write = now;
}
