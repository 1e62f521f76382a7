// The tile scheduler: how a product is shared out among the blocks of a tensor-core kernel.
#include "../problem.cuh"

// One tile of one matrix, over steps `first` to `last` of K.
struct WorkTile {
  int number, matrix, split, row, col, first, last;
};

// Rasterises tiles so that those in flight together share rows and columns in the L2 cache: down a
// band of BAND tiles, then across. For COLS and STEP, an element counts as PARTS values.
template <int ROWS, int COLS, int STEP, int PARTS = 1>
struct TileScheduler {
  static constexpr uint32 BAND = 2048 / ROWS;
  const Problem& p;
  const uint32 tiles_m = ceil_div(p.m, ROWS), tiles_n = ceil_div(p.n * PARTS, COLS);
  const uint32 count = tiles_m * tiles_n * p.count * p.splits;

  INLINE WorkTile operator[](int number) const {
    uint32 index = number, tile = take(index, tiles_m * tiles_n);
    const uint32 matrix = take(index, uint32(p.count)), split = index;
    uint32 in_band = take(tile, BAND * tiles_n);
    const uint32 top = tile * BAND, row = top + take(in_band, smaller(BAND, tiles_m - top));
    const int steps = ceil_div(p.k * PARTS, STEP), split_steps = p.split_k * PARTS / STEP;
    const int first = split * split_steps;
    return {number,
            int(matrix),
            int(split),
            int(row * ROWS),
            int(in_band * COLS),
            first,
            smaller(first + split_steps, steps)};
  }
};
