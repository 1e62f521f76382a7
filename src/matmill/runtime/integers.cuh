// NumPy's names for the integers: NVRTC has no stdint.h.
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

// A float's bits to the nearest bfloat16's, where no instruction does it. NaN stays NaN.
constexpr uint16 round_to_bfloat(uint32 bits) {
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fff;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
