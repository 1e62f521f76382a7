// Split-K with no second launch: a cluster's blocks each sum a part of K for the same tile, and add
// their sums through each other's shared memory.
#include "epilogue.cuh"

constexpr bool HAS_CLUSTERS = CLUSTER_SPLITS > 1;

template <class Products>
INLINE uint32 cluster_size(const Products& p) {
  if constexpr (HAS_CLUSTERS) return p.splits;
  else return 1;
}

// A cluster has one tile. Its part of K is the highest digit of a scheduler's tile number.
INLINE uint32 first_tile_number(uint32 cluster) {
  return blockIdx.x / cluster + blockIdx.x % cluster * (gridDim.x / cluster);
}

// A thread's `sums` are runs of RUN. Each block adds up a share of the runs, in the order of K, and
// calls store(index, totals) for each. Every thread calls this, whether or not it `has_sums`.
template <int RUN, class Sums, class Store>
INLINE void add_over_cluster(const Sums& sums, int blocks, bool has_sums, Store store) {
  using Run = Vector<Accumulator, RUN>;
  constexpr int COUNT = sizeof(Sums) / sizeof(Run);
  const auto runs = bit_cast<Vector<Run, COUNT>>(sums);
  auto& partials = dynamic_shared<Run[COUNT][THREADS]>();
  UNROLL
  for (int i = 0; i < COUNT; ++i) partials[i][threadIdx.x] = runs[i];
  cluster_sync();
  NO_UNROLL
  for (int i = has_sums ? blockIdx.x % blocks : COUNT; i < COUNT; i += blocks) {
    Accumulator totals[RUN] = {};
    UNROLL
    for (int rank = 0; rank < CLUSTER_SPLITS; ++rank) {
      // With no branch, the loads do not wait for each other.
      const Run part = rank < blocks ? *map_shared_rank(&partials[i][threadIdx.x], rank) : Run{};
      UNROLL
      for (int j = 0; j < RUN; ++j) totals[j] = Arithmetic::add(totals[j], part[j]);
    }
    store(i, totals);
  }
  cluster_sync();  // A block's shared memory must outlive the reads.
}
