// The element types, and conversions between them that match NumPy's astype.

struct boolean {
  uint8 byte;  // Any byte but 0 is true.
};
struct float16 {
  uint16 bits;
};
struct bfloat16 {
  uint16 bits;
};
struct Bit;  // What 1-bit tensor cores multiply.
using float32 = float;
using float64 = double;

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real real, imag;
};
using complex64 = Complex<float>;
using complex128 = Complex<double>;

// NVRTC has no standard library, so these stand in for <type_traits>.
template <class T, class U>
constexpr bool is_same = false;
template <class T>
constexpr bool is_same<T, T> = true;
template <class T, class... Us>
constexpr bool one_of = (is_same<T, Us> || ...);
template <class T>
constexpr bool is_signed = one_of<T, int8, int16, int32, int64>;
template <class T>
constexpr bool is_integer = is_signed<T> || one_of<T, uint8, uint16, uint32, uint64>;
template <class T>
constexpr bool is_complex = one_of<T, complex64, complex128>;

template <bool FIRST, class T, class U>
struct Conditional {
  using Type = T;
};
template <class T, class U>
struct Conditional<false, T, U> {
  using Type = U;
};
template <bool FIRST, class T, class U>
using conditional_t = typename Conditional<FIRST, T, U>::Type;

template <int BYTES>
using Signed =
    conditional_t<BYTES == 1, int8,
                  conditional_t<BYTES == 2, int16, conditional_t<BYTES == 4, int32, int64>>>;

template <class T>
constexpr INLINE T smaller(T x, T y) {
  return x < y ? x : y;
}
template <class T>
constexpr INLINE T larger(T x, T y) {
  return x < y ? y : x;
}
template <class T>
constexpr INLINE T ceil_div(T x, int y) {
  return (x + y - 1) / y;
}

template <class To, class From>
INLINE To convert(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_same<From, boolean>) return convert<To>(uint8(x.byte != 0));
  else if constexpr (is_same<From, float16>) return convert<To>(float_from_half(x.bits));
  else if constexpr (is_same<From, bfloat16>)
    return convert<To>(__uint_as_float(uint32(x.bits) << 16));
  else if constexpr (is_complex<From> && is_complex<To>) {
    using Real = decltype(To::real);
    return {Real(x.real), Real(x.imag)};
  } else if constexpr (is_complex<From> && is_same<To, boolean>)
    return {x.real != 0 || x.imag != 0};
  else if constexpr (is_complex<From>) return convert<To>(x.real);
  else if constexpr (is_complex<To>) return {decltype(To::real)(x), 0};
  else if constexpr (is_same<To, boolean>) return {x != 0};
  else if constexpr (is_same<To, float16>)
    return {half_from(conditional_t<is_same<From, double>, double, float>(x))};
  else if constexpr (is_same<To, bfloat16>) return {bfloat_from(float(x))};
  // A GPU saturates a float that does not fit; going through 64 bits wraps it, as a CPU does.
  else if constexpr (is_integer<To> && !is_integer<From>)
    return x < 0 ? To(int64(x)) : To(uint64(x));
  else return To(x);
}

template <class T>
constexpr int parts_of = is_complex<T> ? 2 : 1;

// Part 0 is the real part, and part 1 the imaginary one.
template <class T>
INLINE auto part_of(T x, int part) {
  if constexpr (is_complex<T>) return part ? x.imag : x.real;
  else return x;
}

template <bool WANTED, class T>
INLINE T conjugate_if(T x) {
  if constexpr (WANTED && is_complex<T>) x.imag = -x.imag;
  return x;
}

template <class Real>
INLINE Complex<Real> operator+(Complex<Real> x, Complex<Real> y) {
  return {x.real + y.real, x.imag + y.imag};
}

template <class Real>
INLINE Complex<Real> operator*(Complex<Real> x, Complex<Real> y) {
  return {x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real};
}

// The value that lane `this lane ^ mask` holds.
template <class T>
INLINE T shuffle_xor(T x, int mask) {
  if constexpr (is_complex<T>) return {shuffle_xor(x.real, mask), shuffle_xor(x.imag, mask)};
  else return __shfl_xor_sync(0xffffffff, x, mask);
}
