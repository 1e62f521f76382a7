// Each thread makes a TW×TW patch of the result, so that a value it loads serves several sums.
//
// Registers hold SIDE×SIDE sums, and a wider patch is made in squares of that size.
#include "grids.cuh"
#include "product.cuh"

struct Width {
  int64 tw;
};

// The square at (top, left), as far as it lies above `bottom` and before `right`.
INLINE void multiply_square(const Product& product, int64 depth, int64 top, int64 left,
                            int64 bottom, int64 right) {
  Accumulator sums[SIDE][SIDE] = {};
  for (int64 k = 0; k < depth; ++k) {
    Accumulator a[SIDE], b[SIDE];
    UNROLL
    for (int i = 0; i < SIDE; ++i) {
      a[i] = top + i < bottom ? product.a(top + i, k) : Accumulator{};
      b[i] = left + i < right ? product.b(k, left + i) : Accumulator{};
    }
    UNROLL
    for (int i = 0; i < SIDE; ++i) {
      UNROLL
      for (int j = 0; j < SIDE; ++j) Arithmetic::multiply_add(sums[i][j], a[i], b[j]);
    }
  }
  UNROLL
  for (int i = 0; i < SIDE; ++i) {
    UNROLL
    for (int j = 0; j < SIDE; ++j)
      if (top + i < bottom && left + j < right) product.store(top + i, left + j, sums[i][j]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    coarsened(const Call call, const Problem p, const Extent patches, const Width width) {
  griddepcontrol_wait();
  const int tw = width.tw;
  for (int64 y = thread_y(); y < patches.y; y += threads_y()) {
    for (int64 x = thread_x(); x < patches.x; x += threads_x()) {
      // Rounding up gives the last rows and columns a patch too, where TW does not divide them.
      int64 index = y * patches.x + x;
      const int64 left = take(index, ceil_div(p.n, tw)) * tw, right = smaller(left + tw, p.n);
      const int64 top = take(index, ceil_div(p.m, tw)) * tw, bottom = smaller(top + tw, p.m);
      const Product product(call, p, index);
      for (int64 row = top; row < bottom; row += SIDE)
        for (int64 col = left; col < right; col += SIDE)
          multiply_square(product, p.k, row, col, bottom, right);
    }
  }
}
