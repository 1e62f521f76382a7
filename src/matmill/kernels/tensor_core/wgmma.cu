// The tensor-core main loop for Hopper: a warp-specialised pipeline in which TMA feeds wgmma.
//
// One thread, the producer, starts each step's TMA loads as soon as a pipeline stage is empty. Each
// consumer warpgroup multiplies 64 rows of the tile. Blocks are persistent and take tile after
// tile, so the producer loads the next while the consumers store this one. The blocks of a cluster
// take neighbouring tiles, and each multicasts a share of the operand that they have in common. Or
// else they take the parts of one tile's K.
#include "../clusters.cuh"
#include "../sectors.cuh"
#include "hopper.cuh"
#include "scheme.cuh"

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int CONSUMERS = TILE_M * 2, CONSUMER_WARPS = CONSUMERS / 32;
constexpr int CHUNK_BYTES = 64 * STEP_BYTES;  // 64 lines of a step.
constexpr int BOX_BYTES = 16 * STEP_BYTES;    // What a warp stores at a time.
static_assert((CLUSTER_M > 1) + (CLUSTER_N > 1) + HAS_CLUSTERS <= 1);

struct Stage {
  uint8 a[TILE_M * STEP_BYTES], b[TILE_N * STEP_BYTES];
};

// Half of a warp's rows, for as many columns as there is room for.
constexpr int STRIP_COLS = smaller<int>(TILE_N / PARTS, STRIP_BYTES / sizeof(Output::Element));
using Strip = StagedOutput<8, STRIP_COLS, 32>;

struct SharedStorage {
  Stage stages[STAGES];
  union {
    uint8 out_boxes[CONSUMER_WARPS][2][BOX_BYTES];
    Strip::Storage strips[CONSUMER_WARPS];
  };
  Mbarrier full[STAGES], empty[STAGES];
};

struct OutIndex {
  int64 strides[BATCH_RANK];  // Of the batch, in units of out_map's third axis.
};

// A position in the circular pipeline. Producer and consumers each go round it in the same order.
struct PipelineState {
  SharedStorage& shared = dynamic_shared<SharedStorage>();
  int stage = 0, phase = 0;

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// Loads one operand's part of a stage. TMA takes twice as long to fill a line with zeros as to load
// it, so lines past the operand's end are left as they are. They reach no stored sum.
template <int LINES, bool MN_MAJOR, int MULTICAST>
struct TmaLoader {
  static constexpr int SHARE = (MN_MAJOR ? STEP : LINES) / MULTICAST;
  const TensorMap &map, &edge_map;  // Their boxes are a share, and what whole shares leave over.
  int line = 0, lines = 0, matrix = 0;

  INLINE void seek(int of_matrix, int first, int end) {
    matrix = of_matrix, line = first, lines = larger(0, smaller(end - first, LINES));
  }

  INLINE int bytes() const {
    return MN_MAJOR ? ceil_div(lines, 64) * CHUNK_BYTES : lines * STEP_BYTES;
  }

  INLINE void load(uint8* to, Mbarrier& full, int step, int plane) const {
    const int share = blockIdx.x % MULTICAST * SHARE;
    to += share * STEP_BYTES;
    if constexpr (MN_MAJOR) {
      UNROLL
      for (int i = 0; i < LINES / 64; ++i)
        if (i * 64 < lines)
          tma_load<MULTICAST>(to + i * CHUNK_BYTES, full, map, line + i * 64, step * STEP + share,
                              matrix, plane);
    } else if (share < lines) {
      tma_load<MULTICAST>(to, full, share + SHARE <= lines ? map : edge_map,
                          step * (STEP / PER_PACKED), line + share, matrix, plane);
    }
  }
};

// The scheme drives the producer and the consumers through the same calls, so that they agree on
// the order of the steps. The producer has no accumulators.
struct Producer : PipelineState {
  static constexpr int ACCUMULATORS = 0;
  TmaLoader<TILE_M, A_MN_MAJOR, CLUSTER_N> a;
  TmaLoader<TILE_N, B_MN_MAJOR, CLUSTER_M> b;
  uint32 acc[1] = {};

  template <class, class>
  INLINE void run(int a_plane, int b_plane, int first, int last) {
    NO_UNROLL
    for (int step = first; step < last; ++step, advance()) {
      shared.empty[stage].wait(phase ^ 1);
      shared.full[stage].arrive_expect_tx(a.bytes() + b.bytes());
      a.load(shared.stages[stage].a, shared.full[stage], step, a_plane);
      b.load(shared.stages[stage].b, shared.full[stage], step, b_plane);
    }
  }

  template <class X>
  INLINE void run_promoted(int first, int last) {
    run<X, X>(0, 0, first, last);
  }

  // A block must outlive the other blocks' arrivals at its mbarriers.
  INLINE void drain() {
    for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, advance()) shared.empty[stage].wait(phase ^ 1);
  }
};

struct Consumer : PipelineState {
  static constexpr int ACCUMULATORS = TILE_N / 2;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  int buffer = 0;        // Which of the warp's two boxes is next.
  bool is_idle = false;  // Its rows lie past the end of their group.
  uint32 acc[ACCUMULATORS];

  INLINE int row_of(int i) const { return 16 * warp + i / 2 % 2 * 8 + lane / 4; }
  INLINE int col_of(int i) const { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

  template <class X, class Y>
  INLINE void run(int, int, int first, int last) {
    if (is_idle) return skip(first, last);
    int previous = -1, step = first;
    fence_registers(acc);
    NO_UNROLL
    do {  // With a path round an empty loop, the compiler would wait after every wgmma.
      shared.full[stage].wait(phase);
      multiply<X, Y, true>(acc, 0);
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = stage;
      advance();
    } while (++step < last);
    wgmma_wait<0>();
    fence_registers(acc);
    release(previous);
  }

  // Each step is summed from zero, at most 128 columns at a time, and added on CUDA cores.
  // Meanwhile the other warpgroup keeps the tensor cores busy.
  template <class X>
  INLINE void run_promoted(int first, int last) {
    if (is_idle) return skip(first, last);
    constexpr int AT_ONCE = smaller(ACCUMULATORS, 64);
    uint32 partial[AT_ONCE] = {};
    NO_UNROLL
    for (int step = first; step < last; ++step, advance()) {
      shared.full[stage].wait(phase);
      UNROLL
      for (int done = 0; done < ACCUMULATORS; done += AT_ONCE) {
        fence_registers(partial);
        multiply<X, X, false>(partial, 2 * done);
        wgmma_wait<0>();
        fence_registers(partial);
        if (done + AT_ONCE == ACCUMULATORS) release(stage);
        UNROLL
        for (int i = 0; i < AT_ONCE; ++i)
          acc[done + i] =
              __float_as_uint(__uint_as_float(acc[done + i]) + __uint_as_float(partial[i]));
      }
    }
  }

  // Starts one step's product, for the columns from `col` that `into` covers.
  template <class X, class Y, bool ACCUMULATE, int N>
  INLINE void multiply(uint32 (&into)[N], int col) {
    const uint64 a = wgmma_descriptor(shared.stages[stage].a + warp / 4 * CHUNK_BYTES);
    const uint64 b = wgmma_descriptor(shared.stages[stage].b + col * STEP_BYTES);
    // A quarter of a step, in the descriptors' units of 16 bytes.
    constexpr int A_NEXT = A_MN_MAJOR ? CHUNK_BYTES / 64 : 2,
                  B_NEXT = B_MN_MAJOR ? CHUNK_BYTES / 64 : 2;
    wgmma_fence();
    wgmma_async<X, Y, ACCUMULATE, A_MN_MAJOR, B_MN_MAJOR>(into, a, b);
    UNROLL
    for (int i = 1; i < 4; ++i)
      wgmma_async<X, Y, true, A_MN_MAJOR, B_MN_MAJOR>(into, a + i * A_NEXT, b + i * B_NEXT);
    wgmma_commit();
  }

  INLINE void skip(int first, int last) {
    NO_UNROLL
    for (int step = first; step < last; ++step, advance())
      shared.full[stage].wait(phase), __syncwarp(), release(stage);
  }

  INLINE void release(int done) {
    if (CLUSTER == 1 && lane == 0) shared.empty[done].arrive();
    if (CLUSTER > 1 && lane < CLUSTER) shared.empty[done].arrive_remote(lane);
  }

  // The warp's 16 rows go through shared memory, which turns the fragments into whole rows.
  template <class Scheme>
  INLINE void store(const Scheme& scheme, const Output& out, int row, int col, const TensorMap& map,
                    int matrix) {
    if constexpr (STAGED_OUTPUT) store_strips(scheme, out, row + 16 * warp, col / PARTS);
    else store_boxes(scheme, out, row + 16 * warp, col / PARTS, map, matrix);
  }

  template <class Scheme>
  INLINE void store_with_cluster(const Scheme& scheme, const Output& out, const WorkTile& work,
                                 int blocks) const {
    Accumulator sums[ACCUMULATORS];
    static_assert(!HAS_CLUSTERS || sizeof sums * THREADS <= STAGES * sizeof(Stage));
    UNROLL
    for (int i = 0; i < ACCUMULATORS; ++i) sums[i] = scheme.sum(*this, i);
    named_barrier_sync<CONSUMERS>();  // The sums overwrite the pipeline stages.
    add_over_cluster<4>(sums, blocks, true, [&](int fragment, const Accumulator* totals) {
      const int row = work.row + row_of(0), col = work.col + col_of(4 * fragment);
      out.store<2>(row, col, totals), out.store<2>(row + 8, col, totals + 2);
    });
  }

  // For rows that may start inside a sector: the longer a run is, the fewer ends it has.
  template <class Scheme>
  INLINE void store_strips(const Scheme& scheme, const Output& out, int row, int col) {
    constexpr int PAIR = 2 / PARTS, STRIP_ACCUMULATORS = STRIP_COLS * PARTS / 2;
    UNROLL
    for (int strip = 0; strip < 2 * ACCUMULATORS / STRIP_ACCUMULATORS; ++strip) {
      const int top = row + strip % 2 * 8, left = col + strip / 2 * STRIP_COLS;
      if (top >= out.m || left >= out.n) continue;
      const Strip staged(shared.strips[warp], out, top, left);
      __syncwarp();
      UNROLL
      for (int i = 0; i < STRIP_ACCUMULATORS; i += 4) {
        Accumulator pair[PAIR];
        UNROLL
        for (int j = 0; j < PAIR; ++j)
          pair[j] = scheme.sum(*this, strip / 2 * STRIP_ACCUMULATORS + strip % 2 * 2 + i + j);
        staged.template put<PAIR>(lane / 4, col_of(i) / PARTS, pair);
      }
      __syncwarp();
      staged.copy_out(lane);
    }
  }

  // 128 bytes of each row at a time. TMA stores them if it can address `out`.
  template <class Scheme>
  INLINE void store_boxes(const Scheme& scheme, const Output& out, int row, int col,
                          const TensorMap& map, int matrix) {
    using Staged = conditional_t<TMA_STORE, Output::Element, Accumulator>;
    constexpr int PAIR = 2 / PARTS, COLS = STEP_BYTES / sizeof(Staged);
    constexpr int BOX_ACCUMULATORS = COLS * PARTS / 2;
    UNROLL
    for (int first = 0; first < ACCUMULATORS; first += BOX_ACCUMULATORS, col += COLS, buffer ^= 1) {
      if (row >= out.m || col >= out.n) break;
      uint8* box = shared.out_boxes[warp][buffer];
      Vector<Staged, PAIR> pairs[BOX_ACCUMULATORS / 2] = {};
      UNROLL
      for (int i = 0; i < BOX_ACCUMULATORS; i += PARTS) {
        const Accumulator sum = scheme.sum(*this, first + i);
        pairs[i / 2].set(i % 2,
                         TMA_STORE ? convert<Staged>(out.finish(sum)) : convert<Staged>(sum));
      }
      if (TMA_STORE && lane == 0) tma_store_wait_read<1>();
      __syncwarp();
      UNROLL
      for (int i = 0; i < BOX_ACCUMULATORS / 2; ++i) {
        const int byte = (i / 2 * 4 + lane % 4) * sizeof(pairs[0]);
        uint8* to = box + swizzled(i % 2 * 8 + lane / 4, byte / 16) + byte % 16;
        ::store(reinterpret_cast<Staged*>(to), pairs[i]);
      }
      if (TMA_STORE) fence_proxy_async();
      __syncwarp();
      if (!TMA_STORE) store_rows(box, out, row, col);
      else if (SCHEDULE == ROW_GROUPS && row + 16 > out.m) store_last_rows(box, out, row, col);
      else if (lane == 0) tma_store(box, map, col, row, matrix);
      if (TMA_STORE && lane == 0) tma_store_commit();
    }
  }

  // TMA would go on into the next group's rows.
  INLINE void store_last_rows(const uint8* box, const Output& out, int row, int col) const {
    constexpr int WIDTH = 16 / sizeof(Output::Element);
    col += lane % 8 * WIDTH;
    for (int i = lane / 8; row + i < out.m && col < out.n; i += 4)
      ::store(out.first + (row + i) * out.row_stride + col,
              load<WIDTH>(reinterpret_cast<const Output::Element*>(box + swizzled(i, lane % 8))));
  }

  INLINE void store_rows(const uint8* box, const Output& out, int row, int col) const {
    constexpr int COLS = STEP_BYTES / sizeof(Accumulator),
                  WIDTH = smaller<int>(OUT_WIDTH, 16 / sizeof(Accumulator));
    constexpr int ROW_STEP = 32 * WIDTH / COLS, ROWS = 16 / ROW_STEP;
    const int my_row = lane * WIDTH / COLS, my_col = lane * WIDTH % COLS;
    const int byte = my_col * sizeof(Accumulator);
    Accumulator values[ROWS][WIDTH];
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      const uint8* from = box + swizzled(my_row + i * ROW_STEP, byte / 16) + byte % 16;
      const auto run = load<WIDTH>(reinterpret_cast<const Accumulator*>(from));
      UNROLL
      for (int j = 0; j < WIDTH; ++j) values[i][j] = run[j];
    }
    out.store_rows(row + my_row, ROW_STEP, col + my_col, values);
  }
};

using Tiles = TileScheduler<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N, STEP, PARTS>;

// Calls `each` with every tile that falls to this block.
template <class Each>
INLINE void for_my_tiles(Tiles& tiles, const Scheme& scheme, Each each) {
  WorkTile work;
  uint32 index = first_tile_number(cluster_size(tiles.p)) / CLUSTER;
  NO_UNROLL
  for (; tiles.find(index, work); index += gridDim.x / CLUSTER) {
    // A cluster's blocks must agree. It may be wider than a cell.
    const int last_col = work.col + TILE_N * CLUSTER_N - 1;
    if (scheme.refuses(work.matrix, work.row, work.col) &&
        scheme.refuses(work.matrix, work.row, last_col))
      continue;
    work.row += blockIdx.x % CLUSTER_M * TILE_M, work.col += blockIdx.x % CLUSTER_N * TILE_N;
    work.number = work.number * CLUSTER + blockIdx.x % CLUSTER;
    each(work);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    wgmma(const __grid_constant__ Call call, const __grid_constant__ Problem p,
          const __grid_constant__ Packing packing, const __grid_constant__ OutIndex out_index,
          const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap a_edge_map,
          const __grid_constant__ TensorMap b_map, const __grid_constant__ TensorMap b_edge_map,
          const __grid_constant__ TensorMap out_map) {
  SharedStorage& shared = dynamic_shared<SharedStorage>();
  if (threadIdx.x == CONSUMERS) {
    prefetch_tensor_map(a_map), prefetch_tensor_map(a_edge_map);
    prefetch_tensor_map(b_map), prefetch_tensor_map(b_edge_map);
    for (int i = 0; i < STAGES; ++i)
      shared.full[i].init(1), shared.empty[i].init(CONSUMER_WARPS * CLUSTER);
  }
  fence_mbarrier_init_and_sync<CLUSTER>();
  griddepcontrol_wait();
  Scheme scheme(call, p, packing, Consumer::ACCUMULATORS, CONSUMERS);
  if (!scheme.usable) return;
  Tiles tiles{call, p};

  // Three warpgroups cannot all have the registers that consumers need: the producer's gives
  // some up.
  constexpr bool REALLOCATES_REGISTERS = THREADS == 384;
  if (threadIdx.x >= CONSUMERS) {
    if constexpr (REALLOCATES_REGISTERS) setmaxnreg_dec<40>();
    if (threadIdx.x >= CONSUMERS + 32 || !elect_one()) return;
    Producer producer{{}, {a_map, a_edge_map}, {b_map, b_edge_map}};
    for_my_tiles(tiles, scheme, [&](const WorkTile& work) {
      // A group's tile may start at any row, so it takes the boxes of one that starts at the first.
      const int end = p.m + (SCHEDULE == ROW_GROUPS) * work.row;
      producer.a.seek(p.offset(packing.a.index, work.matrix), work.row, end);
      producer.b.seek(p.offset(packing.b.index, work.matrix), work.col, p.n * PARTS);
      scheme.multiply(producer, work);
    });
    producer.drain();
  } else {
    if constexpr (REALLOCATES_REGISTERS) setmaxnreg_inc<232>();
    Consumer consumer;
    for_my_tiles(tiles, scheme, [&](const WorkTile& work) {
      UNROLL
      for (uint32& sum : consumer.acc) sum = 0;
      consumer.is_idle = SCHEDULE == ROW_GROUPS && work.row + consumer.warp / 4 * 64 >= work.end;
      scheme.multiply(consumer, work);
      if constexpr (HAS_CLUSTERS)
        if (p.splits > 1)
          return consumer.store_with_cluster(scheme, tiles.output(work), work, p.splits);
      store_tile(scheme, consumer, work, tiles.output(work), out_map,
                 int(p.offset(out_index.strides, work.matrix)));
    });
    if (scheme.finishes) tiles.finish(CONSUMERS);
    if (TMA_STORE && consumer.lane == 0) tma_store_wait_read<0>();
  }
}
