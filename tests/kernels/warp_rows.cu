// A warp for each row of a matrix times a vector.
__global__ void gemv(const double* matrix, const double* x, double* y, int rows, int cols) {
  int lane = threadIdx.x % 32;
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (row >= rows) return;
  double sum = 0;
  for (int col = lane; col < cols; col += 32) sum += matrix[row * cols + col] * x[col];
  for (int apart = 16; apart > 0; apart /= 2) sum += __shfl_down_sync(~0u, sum, apart);
  if (lane == 0) y[row] = sum;
}
