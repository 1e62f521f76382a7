// Lists where each matrix of a batch begins, for cuBLAS: all of A's, then B's, then out's.
#include "planes.cuh"

struct Table {
  int64 offset;  // In the scratch.
};

extern "C" __global__ void pointers(const __grid_constant__ Call call,
                                    const __grid_constant__ Problem p,
                                    const __grid_constant__ Packing packing, const Table table) {
  griddepcontrol_wait();
  const int64 matrix = int64(blockIdx.x) * THREADS + threadIdx.x;
  if (matrix >= p.count) return;
  const void** entry = reinterpret_cast<const void**>(call.scratch + table.offset) + matrix;
  entry[0] = packing.a.matrix<A_IN_PLACE>(call.a, call, p, matrix);
  entry[p.count] = packing.b.matrix<B_IN_PLACE>(call.b, call, p, matrix);
  entry[2 * p.count] = call.out + p.offset(p.out.batch, matrix);
}
