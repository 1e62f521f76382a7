// A few outer products added up: K is so short that storing the result is all the work.
//
// Threads lie along a band of rows as if it were one line, so a warp writes whole sectors however
// long a row is. A thread keeps its WIDTH columns of B in registers, and steps from band to band.
// Where rows follow each other with no gap, its run may go on into the next row (STRADDLES).
#include "epilogue.cuh"

struct Bands {
  int64 rows, per_block;     // The rows in a band, and the bands that one block takes.
  int64 blocks_n, blocks_m;  // Blocks, for each matrix.
};

using Row = RegisterTile<A, 1, K, true, 1>;

// For the elements before the first whole sector.
INLINE void multiply_one(Lines<A> rows, Lines<B> cols, const Output& out, uint32 row) {
  const uint32 col = take(row, uint32(out.n));
  Row x;
  RegisterTile<B, 1, K, true, 1> y;
  x.read_if(row < out.m, rows.from(row, 0)), y.read_if(true, cols.from(col, 0));
  Accumulator acc[1][1] = {};
  multiply_register_tiles<K>(acc, x, y);
  out.store<1>(row, col, acc[0]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    outer(const __grid_constant__ Call call, const __grid_constant__ Problem p,
          const __grid_constant__ Bands bands) {
  griddepcontrol_wait();
  uint32 matrix = blockIdx.x;
  const uint32 thread = take(matrix, uint32(bands.blocks_n)) * THREADS + threadIdx.x;
  const int top = take(matrix, uint32(bands.blocks_m)) * uint32(bands.per_block * bands.rows);
  const Output out = Output::of(call, p, matrix, 0);
  const Lines<B> cols = cols_of_b(call, p, matrix);
  Lines<A> rows = rows_of_a(call, p, matrix);

  const uint32 n = p.n, head = -reinterpret_cast<uint64>(out.first) % 32 / sizeof(Out);
  if (top == 0 && thread < head) multiply_one(rows, cols, out, thread);
  if (thread * WIDTH >= uint32(bands.rows) * n) return;

  uint32 line = head + thread * WIDTH;
  const int col = take(line, n), first = top + line, row_step = bands.rows;
  const int below = p.m - first, left = smaller<int>(below, bands.per_block * bands.rows);
  const int in_row = STRADDLES ? n - col : WIDTH;

  RegisterTile<B, WIDTH, K, false, 1> y;
  UNROLL
  for (int i = 0; i < K * WIDTH; ++i) {
    const int k = i / WIDTH, j = i % WIDTH;
    y.vectors[k][j] = cols.load_if(left > 0, j < in_row ? col + j : j - in_row, k);
  }
  rows = rows.from(first, 0);
  auto* to = out.first + first * out.row_stride + col * out.col_step();
  NO_UNROLL
  for (int done = 0; done < left; done += IN_FLIGHT * row_step) {
    Row x[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i)
      x[i].read_if(done + i * row_step < left, rows.from(i * row_step, 0));
    UNROLL
    for (int i = 0; i < IN_FLIGHT;
         ++i, rows = rows.from(row_step, 0), to += row_step * out.row_stride) {
      const int row = done + i * row_step;
      Accumulator acc[1][WIDTH] = {};
      multiply_register_tiles<K>(acc, x[i], y);
      if (in_row < WIDTH) {
        Accumulator rest[1][WIDTH] = {};
        Row next;
        next.read_if(row + 1 < below, rows.from(1, 0));
        multiply_register_tiles<K>(rest, next, y);
        UNROLL
        for (int j = 1; j < WIDTH; ++j) acc[0][j] = j < in_row ? acc[0][j] : rest[0][j];
      }
      if (row < left) out.store_run<WIDTH>(to, row + 1 < below ? WIDTH : in_row, acc[0]);
    }
  }
}
