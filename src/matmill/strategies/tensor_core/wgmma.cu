// The tensor-core main loop for Hopper: the copy engine feeds wgmma through a ring of stages.
//
// One thread, the producer, asks for each step's boxes as soon as a stage is free. Each consumer
// warpgroup multiplies 64 rows of the tile. Blocks stay on the card and take tile after tile, so
// the producer loads the next while the consumers store this one. The blocks of a cluster take
// neighbouring tiles, and each loads a share of the operand they have in common, for all.
#include "hopper.cuh"
#include "scheme.cuh"

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int CONSUMERS = TILE_M * 2, CONSUMER_WARPS = CONSUMERS / 32;
constexpr int CHUNK_BYTES = 64 * STEP_BYTES;  // 64 lines of a step.
constexpr int BOX_BYTES = 16 * STEP_BYTES;    // What a warp stores at a time.
static_assert(CLUSTER_M == 1 || CLUSTER_N == 1);

struct Stage {
  uint8 a[TILE_M * STEP_BYTES], b[TILE_N * STEP_BYTES];
};

struct Shared {
  Stage stages[STAGES];
  uint8 boxes[CONSUMER_WARPS][2][BOX_BYTES];
  Barrier full[STAGES], empty[STAGES];
};

struct Boxes {
  int64 stage_bytes;            // Less than a Stage where an operand has fewer lines than a tile.
  int64 out_index[BATCH_RANK];  // Batch strides, in units of out_map's third axis.
};

// A position in the ring, which producer and consumers each go round in the same order.
struct Ring {
  Shared& shared = dynamic_shared<Shared>();
  int stage = 0, phase = 0;

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct Producer : Ring {
  static constexpr int SUMS = 0;
  const TensorMap &a_map, &b_map;
  const int stage_bytes;
  int row = 0, col = 0, a_matrix = 0, b_matrix = 0;
  uint32 sums[1] = {};

  template <class, class>
  INLINE void run(int a_plane, int b_plane, int first, int last) {
    NO_UNROLL
    for (int step = first; step < last; ++step, advance()) {
      shared.empty[stage].await(phase ^ 1);
      shared.full[stage].arrive_expecting(stage_bytes);
      load<TILE_M, A_ACROSS, CLUSTER_N>(shared.stages[stage].a, a_map, row, step, a_matrix,
                                        a_plane);
      load<TILE_N, B_ACROSS, CLUSTER_M>(shared.stages[stage].b, b_map, col, step, b_matrix,
                                        b_plane);
    }
  }

  template <class X>
  INLINE void run_promoted(int first, int last) {
    run<X, X>(0, 0, first, last);
  }

  template <int LINES, bool ACROSS, int SHARERS>
  INLINE void load(uint8* to, const TensorMap& map, int line, int step, int matrix, int plane) {
    const int share = blockIdx.x % SHARERS * ((ACROSS ? STEP : LINES) / SHARERS);
    to += share * STEP_BYTES;
    Barrier& landed = shared.full[stage];
    if constexpr (ACROSS) {
      UNROLL
      for (int i = 0; i < LINES / 64; ++i)
        load_box<SHARERS>(to + i * CHUNK_BYTES, landed, map, line + i * 64, step * STEP + share,
                          matrix, plane);
    } else {
      load_box<SHARERS>(to, landed, map, step * STEP, line + share, matrix, plane);
    }
  }

  // A block must outlive the other blocks' arrivals at its barriers.
  INLINE void drain() {
    for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, advance()) shared.empty[stage].await(phase ^ 1);
  }
};

struct Consumer : Ring {
  static constexpr int SUMS = TILE_N / 2;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  int turn = 0;  // Which of the warp's two boxes is next.
  uint32 sums[SUMS];

  template <class X, class Y>
  INLINE void run(int, int, int first, int last) {
    int previous = -1, step = first;
    pin(sums);
    NO_UNROLL
    do {  // With a path round an empty loop, the compiler would wait after every wgmma.
      shared.full[stage].await(phase);
      multiply<X, Y, true>(sums, 0);
      await_wgmma<1>();
      if (previous >= 0) release(previous);
      previous = stage;
      advance();
    } while (++step < last);
    await_wgmma<0>();
    pin(sums);
    release(previous);
  }

  // Each step is summed from zero, at most 128 columns at a time, and added on ordinary cores.
  // Meanwhile the other warpgroup keeps the tensor cores busy.
  template <class X>
  INLINE void run_promoted(int first, int last) {
    constexpr int SOME = smaller(SUMS, 64);
    uint32 fresh[SOME] = {};
    NO_UNROLL
    for (int step = first; step < last; ++step, advance()) {
      shared.full[stage].await(phase);
      UNROLL
      for (int done = 0; done < SUMS; done += SOME) {
        pin(fresh);
        multiply<X, X, false>(fresh, 2 * done);
        await_wgmma<0>();
        pin(fresh);
        if (done + SOME == SUMS) release(stage);
        UNROLL
        for (int i = 0; i < SOME; ++i)
          sums[done + i] =
              __float_as_uint(__uint_as_float(sums[done + i]) + __uint_as_float(fresh[i]));
      }
    }
  }

  // Starts one step's product, for the columns from `col` that `into` covers.
  template <class X, class Y, bool ADD, int N>
  INLINE void multiply(uint32 (&into)[N], int col) {
    const uint64 a = describe_tile(shared.stages[stage].a + warp / 4 * CHUNK_BYTES);
    const uint64 b = describe_tile(shared.stages[stage].b + col * STEP_BYTES);
    // A quarter of a step, in the descriptors' units of 16 bytes.
    constexpr int A_NEXT = A_ACROSS ? CHUNK_BYTES / 64 : 2,
                  B_NEXT = B_ACROSS ? CHUNK_BYTES / 64 : 2;
    begin_wgmma();
    wgmma_step<X, Y, ADD, A_ACROSS, B_ACROSS>(into, a, b);
    UNROLL
    for (int i = 1; i < 4; ++i)
      wgmma_step<X, Y, true, A_ACROSS, B_ACROSS>(into, a + i * A_NEXT, b + i * B_NEXT);
    commit_wgmma();
  }

  INLINE void release(int done) {
    if (CLUSTER == 1 && lane == 0) shared.empty[done].arrive();
    if (CLUSTER > 1 && lane < CLUSTER) shared.empty[done].arrive_in(lane);
  }

  // The warp's 16 rows go through shared memory, 128 bytes of each at a time, which turns the
  // fragments into whole rows. The copy engine takes them from there if it can address `out`.
  INLINE void store_tile(const Scheme& scheme, const Output& out, const TensorMap& map, int row,
                         int col, int matrix) {
    using Staged = Either<ENGINE_STORES, Output::Element, Sum>;
    constexpr int PAIR = 2 / PARTS, COLS = STEP_BYTES / sizeof(Staged);
    constexpr int BOX_SUMS = COLS * PARTS / 2;
    row += 16 * warp, col /= PARTS;
    UNROLL
    for (int first = 0; first < SUMS; first += BOX_SUMS, col += COLS, turn ^= 1) {
      if (row >= out.m || col >= out.n) break;
      uint8* box = shared.boxes[warp][turn];
      Vector<Staged, PAIR> pairs[BOX_SUMS / 2] = {};
      UNROLL
      for (int i = 0; i < BOX_SUMS; i += PARTS) {
        const Sum sum = scheme.sum(*this, first + i);
        pairs[i / 2].set(i % 2,
                         ENGINE_STORES ? convert<Staged>(out.stored(sum)) : convert<Staged>(sum));
      }
      if (ENGINE_STORES && lane == 0) await_boxes_read<1>();
      __syncwarp();
      UNROLL
      for (int i = 0; i < BOX_SUMS / 2; ++i) {
        const int byte = (i / 2 * 4 + lane % 4) * sizeof(pairs[0]);
        uint8* to = box + swizzled(i % 2 * 8 + lane / 4, byte / 16) + byte % 16;
        store(reinterpret_cast<Staged*>(to), pairs[i]);
      }
      if (ENGINE_STORES) show_writes_to_copy_engine();
      __syncwarp();
      if (!ENGINE_STORES) store_rows(box, out, row, col);
      else if (lane == 0) store_box(box, map, col, row, matrix);
    }
  }

  INLINE void store_rows(const uint8* box, const Output& out, int row, int col) const {
    constexpr int COLS = STEP_BYTES / sizeof(Sum),
                  WIDTH = smaller<int>(OUT_WIDTH, 16 / sizeof(Sum));
    constexpr int APART = 32 * WIDTH / COLS, ROWS = 16 / APART;
    const int down = lane * WIDTH / COLS, across = lane * WIDTH % COLS, byte = across * sizeof(Sum);
    Sum values[ROWS][WIDTH];
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      const uint8* from = box + swizzled(down + i * APART, byte / 16) + byte % 16;
      const auto run = load<WIDTH>(reinterpret_cast<const Sum*>(from));
      UNROLL
      for (int j = 0; j < WIDTH; ++j) values[i][j] = run[j];
    }
    out.store_rows(row + down, APART, col + across, values);
  }
};

// Calls `each` with every tile that falls to this block.
template <class Each>
INLINE void for_my_tiles(const Problem& p, Each each) {
  const Tiles<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N, STEP, PARTS> tiles{p};
  NO_UNROLL
  for (uint32 index = blockIdx.x / CLUSTER; index < tiles.count; index += gridDim.x / CLUSTER) {
    Work work = tiles[index];
    work.row += blockIdx.x % CLUSTER_M * TILE_M, work.col += blockIdx.x % CLUSTER_N * TILE_N;
    work.number = work.number * CLUSTER + blockIdx.x % CLUSTER;
    each(work);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) __cluster_dims__(CLUSTER, 1, 1)
    wgmma(const __grid_constant__ Call call, const __grid_constant__ Problem p,
          const __grid_constant__ Packing packing, const __grid_constant__ Boxes boxes,
          const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map,
          const __grid_constant__ TensorMap out_map) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == CONSUMERS) {
    prefetch(a_map), prefetch(b_map);
    for (int i = 0; i < STAGES; ++i)
      shared.full[i].start(1), shared.empty[i].start(CONSUMER_WARPS * CLUSTER);
  }
  publish_barriers<CLUSTER>();
  await_earlier_kernels();
  Scheme scheme(call, p, packing, Consumer::SUMS, CONSUMERS);
  if (!scheme.usable) return;

  // Three warpgroups cannot all have the registers that consumers need: the producer's gives way.
  constexpr bool TRADES_REGISTERS = THREADS == 384;
  if (threadIdx.x >= CONSUMERS) {
    if constexpr (TRADES_REGISTERS) shrink_registers<40>();
    if (threadIdx.x != CONSUMERS) return;
    Producer producer{{}, a_map, b_map, int(boxes.stage_bytes)};
    for_my_tiles(p, [&](const Work& work) {
      producer.row = work.row, producer.a_matrix = p.offset(packing.a.index, work.matrix);
      producer.col = work.col, producer.b_matrix = p.offset(packing.b.index, work.matrix);
      scheme.multiply(producer, work);
    });
    producer.drain();
  } else {
    if constexpr (TRADES_REGISTERS) grow_registers<232>();
    Consumer consumer;
    for_my_tiles(p, [&](const Work& work) {
      UNROLL
      for (uint32& sum : consumer.sums) sum = 0;
      scheme.multiply(consumer, work);
      if (!scheme.finishes) return;
      consumer.store_tile(scheme, Output::of(call, p, work.matrix, work.split), out_map, work.row,
                          work.col, p.offset(boxes.out_index, work.matrix));
    });
    if (ENGINE_STORES && consumer.lane == 0) await_boxes_read<0>();
  }
}
