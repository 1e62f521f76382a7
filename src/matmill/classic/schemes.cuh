// Ways to multiply two matrices that are in registers. All but the first are for 4×4.
//
// None divides, so they are exact for integers that wrap. On floats they subtract large terms
// that the plain way never forms, and lose accuracy by it.
#include "../kernels/arithmetic.cuh"

enum Scheme { PLAIN, STRASSEN, WINOGRAD, ROSOWSKI };

#define EACH(i, count) \
  UNROLL               \
  for (int i = 0; i < (count); ++i)

template <int ROWS, int COLS, class T = Accumulator>
struct Matrix {
  T at[ROWS][COLS];
  INLINE T& operator()(int row, int col) { return at[row][col]; }
  INLINE T operator()(int row, int col) const { return at[row][col]; }
};

template <int ROWS, int DEPTH, int COLS>
INLINE Matrix<ROWS, COLS> plain(const Matrix<ROWS, DEPTH>& a, const Matrix<DEPTH, COLS>& b) {
  Matrix<ROWS, COLS> c = {};
  EACH(i, ROWS) EACH(j, COLS) EACH(k, DEPTH) Arithmetic::multiply_add(c(i, j), a(i, k), b(k, j));
  return c;
}

template <class Real>
INLINE Complex<Real> operator-(Complex<Real> x, Complex<Real> y) {
  return {x.real - y.real, x.imag - y.imag};
}

template <class T>
INLINE Matrix<2, 2, T> operator+(Matrix<2, 2, T> x, const Matrix<2, 2, T>& y) {
  EACH(i, 2) EACH(j, 2) x(i, j) = x(i, j) + y(i, j);
  return x;
}

template <class T>
INLINE Matrix<2, 2, T> operator-(Matrix<2, 2, T> x, const Matrix<2, 2, T>& y) {
  EACH(i, 2) EACH(j, 2) x(i, j) = x(i, j) - y(i, j);
  return x;
}

// Strassen's seven products, of numbers or of 2×2 blocks.
template <class T>
INLINE Matrix<2, 2, T> operator*(const Matrix<2, 2, T>& a, const Matrix<2, 2, T>& b) {
  const T m1 = (a(0, 0) + a(1, 1)) * (b(0, 0) + b(1, 1));
  const T m2 = (a(1, 0) + a(1, 1)) * b(0, 0);
  const T m3 = a(0, 0) * (b(0, 1) - b(1, 1));
  const T m4 = a(1, 1) * (b(1, 0) - b(0, 0));
  const T m5 = (a(0, 0) + a(0, 1)) * b(1, 1);
  const T m6 = (a(1, 0) - a(0, 0)) * (b(0, 0) + b(0, 1));
  const T m7 = (a(0, 1) - a(1, 1)) * (b(1, 0) + b(1, 1));
  return {{{m1 + m4 - m5 + m7, m3 + m5}, {m2 + m4, m1 - m2 + m3 + m6}}};
}

// 49 multiplications: seven products of 2×2 blocks, each made of seven.
INLINE Matrix<4, 4> strassen(const Matrix<4, 4>& a, const Matrix<4, 4>& b) {
  Matrix<2, 2, Matrix<2, 2>> x, y;
  EACH(i, 4) EACH(j, 4) {
    x(i / 2, j / 2)(i % 2, j % 2) = a(i, j);
    y(i / 2, j / 2)(i % 2, j % 2) = b(i, j);
  }
  const auto z = x * y;
  Matrix<4, 4> c;
  EACH(i, 4) EACH(j, 4) c(i, j) = z(i / 2, j / 2)(i % 2, j % 2);
  return c;
}

// 48: one product yields two terms of a sum, and two unwanted ones that a row or a column shares.
INLINE Matrix<4, 4> winograd(const Matrix<4, 4>& a, const Matrix<4, 4>& b) {
  Matrix<4, 4> c = {};
  EACH(half, 2) {
    const int k = 2 * half;
    Accumulator of_row[4], of_col[4];
    EACH(i, 4) of_row[i] = a(i, k) * a(i, k + 1), of_col[i] = b(k, i) * b(k + 1, i);
    EACH(i, 4) EACH(j, 4) {
      const Accumulator both = (a(i, k) + b(k + 1, j)) * (a(i, k + 1) + b(k, j));
      c(i, j) = c(i, j) + (both - of_row[i] - of_col[j]);
    }
  }
  return c;
}

// 46: as Winograd's, but each row's unwanted term also does half the work of the first column.
INLINE Matrix<4, 4> rosowski(const Matrix<4, 4>& a, const Matrix<4, 4>& b) {
  Matrix<4, 4> c = {};
  EACH(half, 2) {
    const int k = 2 * half;
    Accumulator of_row[4];
    EACH(i, 4) {
      of_row[i] = a(i, k) * (b(k, 0) + a(i, k + 1));
      c(i, 0) = c(i, 0) + (of_row[i] + a(i, k + 1) * (b(k + 1, 0) - a(i, k)));
    }
    UNROLL
    for (int j = 1; j < 4; ++j) {
      const Accumulator pair = b(k, 0) + b(k, j), of_col = b(k + 1, j) * pair;
      EACH(i, 4) {
        const Accumulator both = (a(i, k) + b(k + 1, j)) * (a(i, k + 1) + pair);
        c(i, j) = c(i, j) + (both - of_row[i] - of_col);
      }
    }
  }
  return c;
}

template <int ROWS, int DEPTH, int COLS>
INLINE Matrix<ROWS, COLS> by_scheme(const Matrix<ROWS, DEPTH>& a, const Matrix<DEPTH, COLS>& b) {
  if constexpr (SCHEME == STRASSEN) return strassen(a, b);
  else if constexpr (SCHEME == WINOGRAD) return winograd(a, b);
  else if constexpr (SCHEME == ROSOWSKI) return rosowski(a, b);
  else return plain(a, b);
}
