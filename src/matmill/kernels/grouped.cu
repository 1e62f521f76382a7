// Separate matrices, of any sizes, in one launch: each block looks up the tile that is its own.
//
// The table is a kernel parameter, so a captured graph keeps its own copy and nothing is uploaded.
#include "tile.cuh"

struct Entry {
  const A* a;
  const B* b;
  Out* out;
  int first_tile, m, n, k;
  int a_row, a_col, b_row, b_col, out_row, out_col;  // Strides, in elements.
};

// Unused entries begin past the last tile.
struct Table {
  Entry entries[CAPACITY];
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    grouped(const __grid_constant__ Call call, const __grid_constant__ Table table) {
  griddepcontrol_wait();
  int low = 0;
  for (int high = CAPACITY; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (table.entries[middle].first_tile <= int(blockIdx.x)) low = middle;
    else high = middle;
  }
  const Entry& e = table.entries[low];
  int tile = blockIdx.x - e.first_tile;
  const int col = take(tile, ceil_div(e.n, TILE_N)) * TILE_N, row = tile * TILE_M;
  multiply_tile({e.a, e.a_row, e.a_col}, {e.b, e.b_col, e.b_row}, e.k,
                {call, e.out, e.m, e.n, e.out_row, e.out_col}, row, col);
}
