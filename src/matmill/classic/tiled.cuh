// A square block of threads makes one tile of the result, one element each.
//
// It walks along K a tile at a time. Each thread fetches one element of A and one of B into shared
// memory, and then uses a whole row and column of what the block fetched.
#include "product.cuh"

INLINE void multiply_tile(const Product& product, const Problem& p, int64 top, int64 left) {
  const int tile = blockDim.x, x = threadIdx.x, y = threadIdx.y;
  Accumulator* a_tile = &dynamic_shared<Accumulator>();
  Accumulator* b_tile = a_tile + tile * tile;
  const int64 row = top + y, col = left + x;

  Accumulator sum = {};
  for (int64 first = 0; first < p.k; first += tile) {
    // A thread past the edge may not leave: the others need it to fetch, and at the barriers.
    a_tile[y * tile + x] = row < p.m && first + x < p.k ? product.a(row, first + x) : Accumulator{};
    b_tile[y * tile + x] = col < p.n && first + y < p.k ? product.b(first + y, col) : Accumulator{};
    __syncthreads();  // Nobody reads the tiles until they are whole.
    for (int k = 0; k < tile; ++k)
      Arithmetic::multiply_add(sum, a_tile[y * tile + k], b_tile[k * tile + x]);
    __syncthreads();  // Nobody overwrites them until all have read them.
  }
  if (row < p.m && col < p.n) product.store(row, col, sum);
}
