// Copies a Gram product's lower triangle to its upper one, and conjugates it if it is Hermitian.
//
// Each square is transposed in shared memory, so that both its loads and its stores coalesce.
#include "arithmetic.cuh"

constexpr bool HERMITIAN = A_CONJUGATED != B_CONJUGATED;

extern "C" __global__ void __launch_bounds__(THREADS)
    mirror(const __grid_constant__ Call call, const __grid_constant__ Problem p) {
  griddepcontrol_wait();
  __shared__ Out square[SIDE][SIDE + ceil_div(4, sizeof(Out))];
  constexpr int ROW_STEP = THREADS / SIDE;
  const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
  const int64 side = ceil_div(p.m, SIDE);
  // Going round a circle, each square meets the half that follows it.
  for (int64 index = blockIdx.x; index < side * (side / 2 + 1) * p.count; index += gridDim.x) {
    int64 matrix = index;
    const int64 apart = take(matrix, side / 2 + 1), one = take(matrix, side);
    const int64 other = (one + apart) % side;
    if (2 * apart == side && other < one) continue;
    const int64 top = larger(one, other) * SIDE, left = smaller(one, other) * SIDE;
    const int rows = valid_count(top, p.m, SIDE), cols = valid_count(left, p.m, SIDE);
    Out* const out = call.out + p.offset(p.out.batch, matrix);
    const Out* from = out + (top + y) * p.out.row + (left + x) * p.out.col;
    Out* to = out + (left + y) * p.out.row + (top + x) * p.out.col;
    UNROLL
    for (int i = 0; i < SIDE; i += ROW_STEP)
      if (y + i < rows && x < cols && (apart || x <= y + i)) square[y + i][x] = from[i * p.out.row];
    __syncthreads();
    UNROLL
    for (int i = 0; i < SIDE; i += ROW_STEP) {
      if (y + i >= cols || x >= rows || !(apart || x >= y + i)) continue;
      const Out value = square[x][y + i];
      if (apart || x > y + i) to[i * p.out.row] = conjugate_if<HERMITIAN>(value);
      else if constexpr (HERMITIAN) to[i * p.out.row] = convert<Out>(part_of(value, 0));
    }
    __syncthreads();
  }
}
