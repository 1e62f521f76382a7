#include <cuda_pipeline.h>

#define TILE 16

// Two stages: the next tiles arrive while these are multiplied.
__global__ void pipelined(const int* A, const int* B, int* C, int M, int N, int K) {
  __shared__ int a[2][TILE][TILE], b[2][TILE][TILE];
  int x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
  int sum = 0;
  for (int step = 0; step * TILE < K + TILE; step++) {
    int first = step * TILE, next = step % 2;
    if (row < M && first + x < K) __pipeline_memcpy_async(&a[next][y][x], A + row * K + first + x, 4);
    else a[next][y][x] = 0;
    if (col < N && first + y < K) __pipeline_memcpy_async(&b[next][y][x], B + (first + y) * N + col, 4);
    else b[next][y][x] = 0;
    __pipeline_commit();
    __pipeline_wait_prior(1);
    __syncthreads();
    for (int k = 0; step > 0 && k < TILE; k++) sum += a[1 - next][y][k] * b[1 - next][k][x];
    __syncthreads();
  }
  if (row < M && col < N) C[row * N + col] = sum;
}
