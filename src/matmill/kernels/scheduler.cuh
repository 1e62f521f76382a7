// The tile schedulers: how the work of one launch is shared out among its blocks.
//
// A block asks `find` for tile after tile, by rising numbers, and calls `finish` when there are no
// more. SCHEDULE says which tiles there are.
#include "epilogue.cuh"

// One tile of one matrix, over steps `first` to `last` of K.
struct WorkTile {
  int number, matrix, split, row, col, first, last;
  int start, end;  // Of its group, along the ragged axis.
};

// Walks along the groups' offsets. An end is clamped, so that it lies between the group's start and
// the end of the axis: bad offsets reach nothing outside the arrays.
struct GroupWalk {
  int group = -1, start = 0, end = 0;
  uint32 first_tile = 0, tiles = 0;

  // Moves on to the group that has a tile. `count_tiles` says how many one of some length has.
  template <class CountTiles>
  INLINE bool seek(uint32 number, const Call& call, int groups, int length,
                   CountTiles count_tiles) {
    NO_UNROLL
    while (number - first_tile >= tiles) {
      if (group + 1 == groups) return false;
      const int64 offset = static_cast<const Offset*>(call.offsets)[++group * call.offset_stride];
      start = end, end = larger<int64>(start, smaller<int64>(offset, length));
      first_tile += tiles, tiles = count_tiles(end - start);
    }
    return true;
  }
};

// For COLS and STEP, an element counts as PARTS values.
template <int ROWS, int COLS, int STEP, int PARTS = 1>
struct TileScheduler {
  const Call& call;
  const Problem& p;
  const uint32 tiles_m = ceil_div(p.m, ROWS), tiles_n = ceil_div(p.n * PARTS, COLS);
  GroupWalk groups;

  INLINE bool find(uint32 number, WorkTile& work) {
    uint32 index = number;
    if constexpr (SCHEDULE == ROW_GROUPS || SCHEDULE == K_GROUPS) {
      const auto down = [&](int size) {
        return SCHEDULE == K_GROUPS ? tiles_m : ceil_div(size, ROWS);
      };
      if (!groups.seek(number, call, p.count, SCHEDULE == K_GROUPS ? p.k : p.m,
                       [&](int size) { return down(size) * tiles_n * uint32(p.splits); }))
        return false;
      work.matrix = groups.group, work.start = groups.start, work.end = groups.end;
      index -= groups.first_tile;
      const uint32 rows = down(work.end - work.start);
      rasterise(take(index, rows * tiles_n), rows, tiles_n, work.row, work.col);
      work.row = work.row * ROWS + (SCHEDULE == ROW_GROUPS) * work.start, work.col *= COLS;
    } else if constexpr (SCHEDULE == TRIANGLE) {
      const uint32 side = ceil_div(p.m, SQUARE), each = side * (side + 1) / 2 * IN_SQUARE;
      if (number >= each * uint32(p.count * p.splits)) return false;
      place_in_triangle(take(index, each), side, work);
      work.matrix = take(index, uint32(p.count));
    } else {
      if (number >= tiles_m * tiles_n * uint32(p.count * p.splits)) return false;
      rasterise(take(index, tiles_m * tiles_n), tiles_m, tiles_n, work.row, work.col);
      work.row *= ROWS, work.col *= COLS, work.matrix = take(index, uint32(p.count));
    }
    const int steps = ceil_div(int64(k(work)) * PARTS, STEP);
    const int each_split =
        SCHEDULE == K_GROUPS ? ceil_div(steps, p.splits) : p.split_k * PARTS / STEP;
    work.number = number, work.split = index, work.first = work.split * each_split;
    work.last = smaller(work.first + each_split, steps);
    // A group may leave a split nothing to sum. That is one step, with no depth.
    if (SCHEDULE == K_GROUPS) work.last = larger(work.last, work.first + 1);
    return true;
  }

  INLINE int m(const WorkTile& work) const { return SCHEDULE == ROW_GROUPS ? work.end : p.m; }
  INLINE int n(const WorkTile&) const { return p.n; }
  INLINE int k(const WorkTile& work) const {
    return SCHEDULE == K_GROUPS ? work.end - work.start : p.k;
  }
  INLINE auto a(const WorkTile& work) const {
    return rows_of_a(call, p, work.matrix).from(0, SCHEDULE == K_GROUPS ? work.start : 0);
  }
  INLINE auto b(const WorkTile& work) const {
    return cols_of_b(call, p, work.matrix).from(0, SCHEDULE == K_GROUPS ? work.start : 0);
  }
  INLINE const A* end_of_a(const WorkTile&) const { return call.a + p.a.end; }
  INLINE const B* end_of_b(const WorkTile&) const { return call.b + p.b.end; }

  INLINE Output output(const WorkTile& work) const {
    Output out = Output::of(call, p, work.matrix, work.split);
    if (SCHEDULE == ROW_GROUPS) out.m = work.end;
    return out;
  }

  // Rows that belong to no group are sums of nothing. Each block's first `threads` call this.
  INLINE void finish(int threads) const {
    if constexpr (SCHEDULE == ROW_GROUPS) {
      const int64 rows = p.m - groups.end;
      const Accumulator nothing = {};
      NO_UNROLL
      for (int64 i = blockIdx.x * threads + threadIdx.x; i < rows * p.n * p.splits;
           i += gridDim.x * threads) {
        int64 split = i;
        const int64 col = take(split, p.n), row = groups.end + take(split, rows);
        Output::of(call, p, 0, split).template store<1>(row, col, &nothing);
      }
    }
  }

 private:
  static constexpr int SQUARE = larger(ROWS, COLS / PARTS), DOWN_SQUARE = SQUARE / ROWS,
                       IN_SQUARE = DOWN_SQUARE * (SQUARE * PARTS / COLS);

  // Tiles in flight together should share rows and columns in the L2 cache. So they go down a band
  // of tiles, and then across. A single wave walks K in step, and the cache answers neighbouring
  // SMs' requests for a line as one. There a low band lets more of them share a tile of A.
  static INLINE void rasterise(uint32 tile, uint32 down, uint32 across, int& row, int& col) {
    constexpr uint32 WAVE = 144;  // A whole Hopper chip's SMs.
    const uint32 band = down * across <= WAVE ? 4 : 2048 / ROWS;
    uint32 in_band = take(tile, band * across);
    const uint32 top = tile * band;
    row = top + take(in_band, smaller(band, down - top)), col = in_band;
  }

  // The triangle is made of squares. Going round a circle, each meets the half that follows it.
  static INLINE void place_in_triangle(uint32 tile, uint32 side, WorkTile& work) {
    const uint32 inner = take(tile, uint32(IN_SQUARE)), followers = (side + 1) / 2;
    int one = tile - side * followers, apart = side / 2;  // Those that are opposite each other.
    if (one < 0) rasterise(tile, side, followers, one, apart);
    const int other = (one + apart) % side;
    work.row = larger(one, other) * SQUARE + inner % DOWN_SQUARE * ROWS;
    work.col = smaller(one, other) * SQUARE * PARTS + inner / DOWN_SQUARE * COLS;
  }
};

// Separate matrices, of any sizes. The table is a kernel parameter, so a captured graph keeps its
// own copy and nothing is uploaded.
struct List {
  static constexpr int CAPACITY = 508;
  struct Entry {
    const A* a;
    const B* b;
    Out* out;
    int first_tile, m, n, k;
    int a_row, a_col, b_row, b_col, out_row, out_col;  // Strides, in elements.
  } entries[CAPACITY];
  int count, tiles;
};

template <int ROWS, int COLS, int STEP>
struct ListScheduler {
  const Call& call;
  const List& list;

  INLINE bool find(uint32 number, WorkTile& work) const {
    if (number >= list.tiles) return false;
    int low = 0;
    for (int high = list.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (list.entries[middle].first_tile <= number ? low : high) = middle;
    }
    const List::Entry& e = list.entries[low];
    int tile = number - e.first_tile;
    const int row = take(tile, ceil_div(e.m, ROWS)) * ROWS;
    work = {int(number), low, 0, row, tile * COLS, 0, ceil_div(e.k, STEP)};
    return true;
  }

  INLINE int m(const WorkTile& work) const { return list.entries[work.matrix].m; }
  INLINE int n(const WorkTile& work) const { return list.entries[work.matrix].n; }
  INLINE int k(const WorkTile& work) const { return list.entries[work.matrix].k; }
  INLINE Lines<A> a(const WorkTile& work) const {
    const List::Entry& e = list.entries[work.matrix];
    return {e.a, e.a_row, e.a_col};
  }
  INLINE Lines<B> b(const WorkTile& work) const {
    const List::Entry& e = list.entries[work.matrix];
    return {e.b, e.b_col, e.b_row};
  }
  // Only kernels that take no negative strides ask for these.
  INLINE const A* end_of_a(const WorkTile& work) const {
    return a(work).from(m(work) - 1, k(work) - 1).first + 1;
  }
  INLINE const B* end_of_b(const WorkTile& work) const {
    return b(work).from(n(work) - 1, k(work) - 1).first + 1;
  }

  INLINE Output output(const WorkTile& work) const {
    const List::Entry& e = list.entries[work.matrix];
    return {call, reinterpret_cast<Output::Element*>(e.out), e.m, e.n, e.out_row, e.out_col};
  }

  INLINE void finish(int) const {}
};

// The cells of the result that a scheme for floats leaves to a plain kernel: a byte for each, in
// the scratch, after one that says whether there are any. With strides of 0, cells share a byte.
// With a size of 0 there is no scheme before, and every cell counts as left.
struct Refusals {
  static constexpr int CELL = 256;
  int64 offset, size, matrix_stride, row_stride, col_stride;

  // A whole grid calls this.
  INLINE void clear(const Call& call) const {
    for (int64 i = blockIdx.x * THREADS + threadIdx.x; i < size; i += gridDim.x * THREADS)
      call.scratch[offset + i] = 0;
  }
  INLINE void add(const Call& call, int matrix, int row, int col) const {
    call.scratch[offset] = cell(call, matrix, row, col) = 1;
  }
  INLINE bool has_any(const Call& call) const { return !size || call.scratch[offset]; }
  // A whole block calls this.
  INLINE bool has_all(const Call& call) const {
    bool has_all = has_any(call);
    for (int64 i = 1 + threadIdx.x; has_all && i < size; i += THREADS)
      has_all = call.scratch[offset + i];
    return __syncthreads_and(has_all);
  }
  INLINE bool has(const Call& call, const Problem& p, int matrix, int row, int col) const {
    return !size || cell(call, matrix, smaller<int>(row, p.m - 1), smaller<int>(col, p.n - 1));
  }

 private:
  INLINE uint8& cell(const Call& call, int matrix, int row, int col) const {
    return call.scratch[offset + 1 + matrix * matrix_stride + row / CELL * row_stride +
                        col / CELL * col_stride];
  }
};

// Its cells are those that each scheme in turn has refused.
struct RefusedProblem : Problem {
  Refusals earlier, refusals;
};

template <int ROWS, int COLS, int STEP>
struct RefusalScheduler : TileScheduler<ROWS, COLS, STEP> {
  const Refusals &earlier, &refusals;
  const bool has_any;

  INLINE RefusalScheduler(const Call& call, const RefusedProblem& p)
      : TileScheduler<ROWS, COLS, STEP>{call, p},
        earlier(p.earlier),
        refusals(p.refusals),
        has_any(earlier.has_any(call) && refusals.has_any(call)) {}

  // It may pass on to a later number of this block's.
  INLINE bool find(uint32 number, WorkTile& work) {
    NO_UNROLL
    for (; has_any && TileScheduler<ROWS, COLS, STEP>::find(number, work); number += gridDim.x)
      if (earlier.has(this->call, this->p, work.matrix, work.row, work.col) &&
          refusals.has(this->call, this->p, work.matrix, work.row, work.col))
        return true;
    return false;
  }

  INLINE void finish(int threads) const {
    if (has_any) TileScheduler<ROWS, COLS, STEP>::finish(threads);
  }
};

// For a kernel that takes any of the three: its second parameter, and the scheduler for that.
using Products =
    conditional_t<SCHEDULE == LIST, List, conditional_t<ONLY_REFUSED, RefusedProblem, Problem>>;
template <int ROWS, int COLS, int STEP>
using Scheduler = conditional_t<SCHEDULE == LIST, ListScheduler<ROWS, COLS, STEP>,
                                conditional_t<ONLY_REFUSED, RefusalScheduler<ROWS, COLS, STEP>,
                                              TileScheduler<ROWS, COLS, STEP>>>;
