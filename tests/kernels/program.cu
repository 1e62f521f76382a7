#include <cstdio>
#include <iostream>
#include <vector>

__global__ void multiply(const float* A, const float* B, float* C, int M, int K, int N) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= M || col >= N) return;
  float sum = 0;
  for (int k = 0; k < K; k++) sum += A[row * K + k] * B[k * N + col];
  C[row * N + col] = sum;
}

int main(int argc, char** argv) {
  int m = 20, k = 20, n = 20;
  std::vector<float> a(m * k, 2), b(k * n, 3), c(m * n);
  float *d_a, *d_b, *d_c;
  cudaMalloc(&d_a, m * k * sizeof(float));
  cudaMalloc(&d_b, k * n * sizeof(float));
  cudaMalloc(&d_c, m * n * sizeof(float));
  cudaMemcpy(d_a, a.data(), m * k * sizeof(float), cudaMemcpyHostToDevice);
  cudaMemcpy(d_b, b.data(), k * n * sizeof(float), cudaMemcpyHostToDevice);
  dim3 block(16, 16), grid((n + 15) / 16, (m + 15) / 16);
  multiply<<<grid, block>>>(d_a, d_b, d_c, m, k, n);
  cudaMemcpy(c.data(), d_c, m * n * sizeof(float), cudaMemcpyDeviceToHost);
  return c.back() != 6 * k;
}
