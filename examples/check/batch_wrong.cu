// Ten 4×4 matrices times one shared matrix, with a thread for each element. It has one fault.
#include <stdio.h>

#define COUNT 10
#define SIDE 4

__global__ void multiply(const float* many, const float* one, float* out) {
  int matrix = blockIdx.x, row = threadIdx.y, col = threadIdx.x;
  float sum = 0;
  for (int k = 0; k < SIDE; k++) sum += many[row * SIDE + k] * one[k * SIDE + col];
  out[(matrix * SIDE + row) * SIDE + col] = sum;
}

int main() {
  float *many, *one, *out;
  cudaMallocManaged(&many, COUNT * SIDE * SIDE * sizeof(float));
  cudaMallocManaged(&one, SIDE * SIDE * sizeof(float));
  cudaMallocManaged(&out, COUNT * SIDE * SIDE * sizeof(float));
  for (int i = 0; i < COUNT * SIDE * SIDE; i++) many[i] = 1;
  for (int i = 0; i < SIDE * SIDE; i++) one[i] = 2;

  multiply<<<COUNT, dim3(SIDE, SIDE)>>>(many, one, out);
  cudaDeviceSynchronize();
  printf("the last element is %g\n", out[COUNT * SIDE * SIDE - 1]);
}
