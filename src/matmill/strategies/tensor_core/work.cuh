// How a product is shared out among the blocks of a tensor-core kernel.
#include "../cuda/problem.cuh"

// One tile of one matrix, over steps `first` to `last` of K.
struct Work {
  int number, matrix, split, row, col, first, last;
};

// Numbers tiles so that those in flight together share rows and columns, and so the L2 cache:
// down a band of BAND tiles, then across. For COLS and STEP, an element counts as PARTS values.
template <int ROWS, int COLS, int STEP, int PARTS = 1>
struct Tiles {
  static constexpr uint32 BAND = 2048 / ROWS;
  const Problem& p;
  const uint32 down = ceil_div(p.m, ROWS), across = ceil_div(p.n * PARTS, COLS);
  const uint32 count = down * across * p.count * p.splits;

  INLINE Work operator[](int number) const {
    uint32 index = number, tile = take(index, down * across);
    const uint32 matrix = take(index, uint32(p.count)), split = index;
    uint32 in_band = take(tile, BAND * across);
    const uint32 top = tile * BAND, row = top + take(in_band, smaller(BAND, down - top));
    const int steps = ceil_div(p.k * PARTS, STEP), each = p.split_k * PARTS / STEP;
    const int first = split * each;
    return {number,
            int(matrix),
            int(split),
            int(row * ROWS),
            int(in_band * COLS),
            first,
            smaller(first + each, steps)};
  }
};
