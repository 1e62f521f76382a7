// Floats of any width, in software. A type is its bits, its bits of exponent, and whether it is a
// signed integer, in a byte each.
#include "machine.cuh"

inline int bits_of(int type) { return type & 255; }
inline int exponent_bits_of(int type) { return type >> 8 & 255; }
inline double power_of_two(int exponent) { return __longlong_as_double(1023ll + exponent << 52); }

__forceinline__ double widened(uint64 bits, int type) {
  const int size = bits_of(type), exponent_bits = exponent_bits_of(type);
  if (!exponent_bits)
    return type >> 16 ? int64(bits << 64 - size) >> 64 - size
                      : int64(bits << 64 - size >> 64 - size);
  if (type == TF32) return __uint_as_float(bits & 0xffffe000);  // Its last bits are ignored.
  if (size == 64) return __longlong_as_double(bits);
  if (size == 32) return __uint_as_float(bits);
  const int fraction_bits = size - 1 - exponent_bits, highest = (1 << exponent_bits) - 1;
  const int exponent = bits >> fraction_bits & highest, fraction = bits & (1 << fraction_bits) - 1;
  const double magnitude = exponent == highest
                               ? __longlong_as_double(2047ll << 52 | uint64(fraction != 0) << 51)
                               : (fraction | (exponent > 0) << fraction_bits) *
                                     power_of_two(max(exponent, 1) - highest / 2 - fraction_bits);
  return bits >> size - 1 & 1 ? -magnitude : magnitude;
}

EXPORT double widen(uint64 bits, int64 type) { return widened(bits, type); }

// To a float of up to 32 bits.
EXPORT uint64 narrow(double value, int64 type, int64 rounding) {
  const int size = bits_of(type), exponent_bits = exponent_bits_of(type);
  const int fraction_bits = size - 1 - exponent_bits;
  const uint64 bits = __double_as_longlong(value), is_negative = bits >> 63;
  const uint64 sign = is_negative << size - 1,
               infinity = (1ull << exponent_bits) - 1 << fraction_bits;
  const int exponent = (bits >> 52 & 2047) - 1023, least = 2 - (1 << exponent_bits - 1);
  if (exponent == 1024) return bits << 12 ? (1ull << size - 1) - 1 : sign | infinity;
  const uint64 significand = bits << 12 >> 12 | uint64(exponent > -1023) << 52;
  const int dropped = min(63, 52 - fraction_bits + max(0, least - exponent));
  const uint64 kept = significand >> dropped, half = 1ull << dropped - 1;
  const uint64 rest = significand & 2 * half - 1;
  const bool is_nearest = rounding == RN || rounding == RNA;
  const bool is_outward = rounding == (is_negative ? RM : RP);
  const bool goes_up =
      is_nearest ? rest + (rounding == RNA || kept & 1) > half : is_outward && rest;
  const uint64 result = (uint64(max(exponent, least) - least) << fraction_bits) + kept + goes_up;
  return sign | min(result, infinity - !(is_nearest || is_outward));
}
