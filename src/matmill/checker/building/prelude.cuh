// What kernels take for granted from the host's headers, which NVRTC does not have.
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t, intptr_t;
typedef long ptrdiff_t, ssize_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t, ushort;
typedef unsigned uint32_t, uint;
typedef unsigned long long uint64_t, uintptr_t;  // As CUDA's own headers have them for NVRTC.
typedef unsigned long ulong;

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define FLT_MAX 3.40282347e38f
#define FLT_EPSILON 1.19209290e-7f
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)

namespace std {
using ::abs, ::ceil, ::fabs, ::floor, ::fma, ::max, ::min, ::sqrt;
using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::ptrdiff_t, ::size_t, ::uintptr_t;
using ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t;
}  // namespace std
