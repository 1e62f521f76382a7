// A few outer products added up: K is so short that storing the result is all the work.
//
// Threads lie along a band of rows as if it were one line, so a warp writes whole sectors however
// long a row is. A thread keeps its WIDTH columns of B in registers, and steps from band to band.
#include "epilogue.cuh"

struct Bands {
  int64 rows, per_block;     // The rows in a band, and the bands that one block takes.
  int64 blocks_n, blocks_m;  // Blocks, for each matrix.
};

extern "C" __global__ void __launch_bounds__(THREADS)
    outer(const __grid_constant__ Call call, const __grid_constant__ Problem p,
          const __grid_constant__ Bands bands) {
  griddepcontrol_wait();
  uint32 matrix = blockIdx.x;
  const uint32 place = (take(matrix, uint32(bands.blocks_n)) * THREADS + threadIdx.x) * WIDTH;
  const int top = take(matrix, uint32(bands.blocks_m)) * uint32(bands.per_block * bands.rows);
  const uint32 n = p.n, length = bands.rows * n;
  if (place >= length) return;

  // The first few threads take the band's end, so that the others begin on a sector.
  const Output out = Output::of(call, p, matrix, 0);
  const uint32 skew = length < 32 ? 0 : reinterpret_cast<uint64>(out.first) % 32 / sizeof(Out);
  uint32 line = place - skew + (place < skew ? length : 0);
  const int col = take(line, n), first = top + line, row_step = bands.rows;
  const int left = smaller<int64>(p.m, top + bands.per_block * bands.rows) - first;

  RegisterTile<B, WIDTH, K, false, 1> y;
  y.read_if(left > 0, cols_of_b(call, p, matrix).from(col, 0));
  Lines<A> rows = rows_of_a(call, p, matrix).from(first, 0);
  auto* to = out.first + first * out.row_stride + col * out.col_step();
  NO_UNROLL
  for (int done = 0; done < left; done += IN_FLIGHT * row_step) {
    RegisterTile<A, 1, K, true, 1> x[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i, rows = rows.from(row_step, 0))
      x[i].read_if(done + i * row_step < left, rows);
    UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i, to += row_step * out.row_stride) {
      Accumulator acc[1][WIDTH] = {};
      multiply_register_tiles<K>(acc, x[i], y);
      if (done + i * row_step < left) out.store_run<WIDTH>(to, WIDTH, acc[0]);
    }
  }
}
