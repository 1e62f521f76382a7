// Each thread makes a patch of TW×TW results. The kernel has two faults.
#define TW 2
#define BLOCK 8

__global__ void multiply(const float* a, const float* b, float* c, int n) {
  int top = blockIdx.y * BLOCK + threadIdx.y * TW;
  int left = blockIdx.x * BLOCK + threadIdx.x * TW;
  float sum = 0;
  for (int row = top; row < top + TW && row < n; row++) {
    for (int col = left; col < left + TW && col < n; col++) {
      for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + col];
      c[row * n + col] = sum;
    }
  }
}

void launch(const float* a, const float* b, float* c, int n) {
  int blocks = (n + BLOCK * TW - 1) / (BLOCK * TW);
  multiply<<<dim3(blocks, blocks), dim3(BLOCK, BLOCK)>>>(a, b, c, n);
}
