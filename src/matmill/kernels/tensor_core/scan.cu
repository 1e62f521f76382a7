// Finds the LineScale of every line, for float_residues.cuh, and clears the refusals.
//
// It works in integers and float32, relative to each line's largest exponent: many cards have few
// float64 units. A block takes GROUP lines, with GROUP threads along each.
#include "scheme.cuh"

constexpr int GROUP = 16, DEPTH = 16 / parts_of<Result>;
static_assert(THREADS == GROUP * GROUP);
constexpr float SLACK = 1.002f;      // For this file's own roundings, and those of the guard.
constexpr float MOST_LOPSIDED = 32;  // Of a complex line's two parts.

// A magnitude as the leading word of a float64 holds it. The least float is taken for a zero.
INLINE uint32 leading_word(double x) { return __double2hiint(x) & 0x7fffffff; }
INLINE uint32 leading_word(float x) {
  const uint32 magnitude = __float_as_uint(x) & 0x7fffffff;
  return magnitude >= 0x7f800000 ? 0x7ff00000 : (magnitude >> 3) + (1023 - 127 << 20);
}
INLINE bool is_nonzero(double x) { return __double_as_longlong(x) << 1; }
INLINE bool is_nonzero(float x) { return __float_as_uint(x) << 1; }

// What is too small for a float32 becomes zero.
INLINE float relative(uint32 word, int exponent) {
  return __int_as_float(larger(int(word) - (exponent - 127 << 20), 0) << 3);
}

struct alignas(32) Norms {
  int exponent = 0, nonzeros = 0;  // The largest, with a float64's bias.
  float sum = 0, squares = 0;      // Of magnitudes, over 2^exponent.
  float reals = 0, imags = 0;      // The same sum for each part.
  int nonzero_parts = 0;           // A bit for each.

  INLINE void raise_to(int other) {
    const float factor = relative(exponent << 20, larger(exponent, other));
    exponent = larger(exponent, other), sum *= factor, squares *= factor * factor;
    reals *= factor, imags *= factor;
  }

  INLINE void see(const Result (&values)[DEPTH]) {
    uint32 largest = 0;
    UNROLL
    for (int i = 0; i < DEPTH * parts_of<Result>; ++i)
      largest = larger(largest, leading_word(part_of(values[i % DEPTH], i / DEPTH)));
    raise_to(largest >> 20);
    UNROLL
    for (const Result value : values) {
      const auto real = part_of(value, 0), imag = part_of(value, 1);
      const float x = relative(leading_word(real), exponent);
      const float y = is_complex<Result> ? relative(leading_word(imag), exponent) : 0;
      sum += is_complex<Result> ? sqrtf(x * x + y * y) : x, squares += x * x + y * y;
      nonzeros += is_nonzero(real) || is_nonzero(imag);
      if constexpr (is_complex<Result>)
        reals += x, imags += y, nonzero_parts |= is_nonzero(real) | is_nonzero(imag) << 1;
    }
  }

  INLINE void join(Norms other) {
    raise_to(other.exponent), other.raise_to(exponent);
    sum += other.sum, squares += other.squares, nonzeros += other.nonzeros;
    reals += other.reals, imags += other.imags, nonzero_parts |= other.nonzero_parts;
  }

  // The parts share one scale, so a far smaller one would lose its digits, as in 1 + 1e-20i.
  INLINE bool is_lopsided() const {
    return nonzero_parts == 3 && MOST_LOPSIDED * fminf(reals, imags) < fmaxf(reals, imags);
  }

  INLINE LineScale scale(const Packing& packing, int k) const {
    if (!nonzeros) return {};
    constexpr int BITS = 8 * sizeof(Scheme::Real), REACH = BITS == 64 ? 1000 : 120;
    const auto exponent_of = [](float x) { return (__float_as_int(x) >> 23) - 127; };
    const auto power = [](int x) { return __int_as_float(127 + x << 23); };
    // No sum can then pass P/2, by the Cauchy-Schwarz inequality, and no integer its type.
    const int up = smaller(exponent_of(packing.longest_norm / (SLACK * sqrtf(squares))), BITS - 2);
    const int scaling = up - (exponent - 1023);
    // A lone element must pass through exactly, as in A @ I.
    if (nonzeros == 1 || is_lopsided() || exponent == 2047 || scaling < -REACH || scaling > REACH)
      return {0, 0, __int_as_float(0x7f800000), 0};
    // Typical magnitudes become 48 to 96.
    const int shift = larger(up + exponent_of(squares / sum / 48), 12);
    constexpr float ROUNDING = is_complex<Result> ? 0.7072f : 0.5f;
    constexpr float ROOT_OF_EPS = BITS == 64 ? 0x1p-26f : 0.00034526f;
    const float noise = packing.dropped_bits ? power(packing.dropped_bits + NOISE_BITS) : 0;
    return {scaling, shift, SLACK * (ROUNDING * sum * power(up) + k + noise),
            power(-shift) / (ROOT_OF_EPS * sqrtf(ALLOWED_EPS))};
  }
};

// `group` counts on through the stored matrices.
template <class T, bool ALONG_K, class Source>
INLINE void scan_group(Source source, int64 group, int lines, const Strides& strides,
                       const Planes& planes, LineScale* scales, const Problem& p,
                       const Packing& packing) {
  const int near = threadIdx.x % GROUP, far = threadIdx.x / GROUP;
  const int mine = ALONG_K ? far : near, lane = ALONG_K ? near : far;
  const int line = take(group, int64(ceil_div(lines, GROUP))) * GROUP + mine;
  source.first += planes.offset_of(group, p, strides);
  Norms norms;
  NO_UNROLL
  for (int k = lane; k < p.k; k += DEPTH * GROUP) {
    Result values[DEPTH];
    UNROLL
    for (int i = 0; i < DEPTH; ++i)
      values[i] = convert<Result>(
          source.load_if(line < lines && k + i * GROUP < p.k, line, k + i * GROUP)[0]);
    norms.see(values);
  }
  __shared__ Vector<int, 8> parts[GROUP][GROUP];
  parts[lane][mine] = bit_cast<Vector<int, 8>>(norms);
  __syncthreads();
  if (lane > 0 || line >= lines) return;
  for (int i = 1; i < GROUP; ++i) norms.join(bit_cast<Norms>(parts[i][mine]));
  scales[group * lines + line] = norms.scale(packing, p.k);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    scan(const __grid_constant__ Call call, const __grid_constant__ Problem p,
         const __grid_constant__ Packing packing) {
  griddepcontrol_wait();
  packing.refusals.clear(call);
  const int64 of_b = blockIdx.x - ceil_div(p.m, GROUP) * packing.a.matrices;
  if (of_b < 0)
    scan_group<A, A_ALONG_K>(rows_of_a(call, p, 0), blockIdx.x, p.m, p.a, packing.a,
                             LineScale::all(call, packing, false), p, packing);
  else
    scan_group<B, B_ALONG_K>(cols_of_b(call, p, 0), of_b, p.n, p.b, packing.b,
                             LineScale::all(call, packing, true), p, packing);
}
