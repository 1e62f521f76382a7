#define TILE 16

__global__ void tiled(const float* A, const float* B, float* C, int M, int N, int K) {
  __shared__ float a[TILE][TILE];
  __shared__ float b[TILE][TILE];
  int x = threadIdx.x;
  int y = threadIdx.y;
  int row = blockIdx.y * TILE + y;
  int col = blockIdx.x * TILE + x;
  float sum = 0;
  for (int first = 0; first < K; first += TILE) {
    a[y][x] = row < M && first + x < K ? A[row * K + first + x] : 0;
    b[y][x] = col < N && first + y < K ? B[(first + y) * N + col] : 0;
    __syncthreads();  // The tiles are whole.
    for (int k = 0; k < TILE; k++)
      sum += a[y][k] * b[k][x];
    __syncthreads();  // All have read them.
  }
  if (row < M && col < N) C[row * N + col] = sum;
}
