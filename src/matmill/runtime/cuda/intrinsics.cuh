// What kernels need from the hardware beyond CUDA C++.
#include "../integers.cuh"

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// With programmatic dependent launch, a kernel may begin while the one before it still runs. This
// waits for that one to end, so call it before touching global memory.
INLINE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel in the stream start now. It runs as far as its griddepcontrol_wait.
INLINE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for every thread of the cluster, and makes their writes visible.
INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
template <class T>
INLINE const T* map_shared_rank(const T* shared, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}

#ifdef __CUDACC_RDC__
// Launches a kernel from the device, unordered with its siblings, and says whether that worked.
template <auto CHILD, class... Parameters>
INLINE bool launch_child(dim3 blocks, dim3 threads, uint32 shared, Parameters... parameters) {
  CHILD<<<blocks, threads, shared, cudaStreamFireAndForget>>>(parameters...);
  return cudaGetLastError() == cudaSuccess;
}
#endif

template <class T>
INLINE T& dynamic_shared() {
  extern __shared__ __align__(1024) uint8 dynamic_bytes[];
  return *reinterpret_cast<T*>(dynamic_bytes);
}

INLINE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Adds bytes · count to an address in one instruction. The compiler would hold or rebuild a 64-bit
// product for each count.
template <class T>
INLINE T* offset_by(T* global, int bytes, int count) {
  uint64 address = __cvta_generic_to_global(global);
  if (count) asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(bytes), "r"(count));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// A predicated load of one or two bytes, which gives zero unless `wanted`. A branch would keep the
// compiler from sharing the arithmetic of several such addresses.
template <class T>
INLINE uint32 load_narrow_if(const T* global, bool wanted) {
  uint32 bits = 0;
#define LOAD(type)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global." type " %0, [%1]; }" \
               : "+r"(bits)                                                              \
               : "l"(__cvta_generic_to_global(global)), "r"(uint32(wanted))              \
               : "memory")
  if constexpr (sizeof(T) == 1) LOAD("u8");
  else LOAD("u16");
#undef LOAD
  return bits;
}

INLINE float float_from_half(uint16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE uint16 half_from(float value) {
  uint16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

INLINE uint16 half_from(double value) {
  uint16 bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

INLINE uint16 bfloat_from(float value) {
#if __CUDA_ARCH__ >= 800
  uint16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return round_to_bfloat(__float_as_uint(value));
#endif
}

// Starts a copy of BYTES (4, 8 or 16) to shared memory. Those past `valid` arrive as zeros.
// PREFETCH_L2 brings the 128 bytes round a whole copy of 4 or 8 to the L2 cache, for other blocks.
template <int BYTES, bool PREFETCH_L2 = false>
INLINE void cp_async(void* shared, const void* global, int valid = BYTES) {
#if __CUDA_ARCH__ >= 800
  const uint32 to = shared_address(shared);
  if constexpr (PREFETCH_L2 && BYTES < 16) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(to), "l"(global),
                 "n"(BYTES)
                 : "memory");
  } else if (valid < BYTES) {
    // Whole words, and then bytes: compute-sanitizer takes a short copy to read all of its BYTES.
    UNROLL
    for (int i = 0; i < BYTES / 4; ++i) {
      const int left = valid - 4 * i;
      const uint8* from = static_cast<const uint8*>(global) + 4 * i;
      if (left >= 4) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + 4 * i), "l"(from)
                     : "memory");
      } else {
        uint32 word = 0;
        NO_UNROLL
        for (int byte = left - 1; byte >= 0; --byte) word = word << 8 | from[byte];
        static_cast<uint32*>(shared)[i] = word;
      }
    }
  } else if constexpr (BYTES < 16) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  }
#else
  struct alignas(BYTES) Piece {
    uint8 bytes[BYTES];
  };
  if (valid == BYTES) *static_cast<Piece*>(shared) = *static_cast<const Piece*>(global);
  else
    for (int i = 0; i < BYTES; ++i)
      static_cast<uint8*>(shared)[i] = i < valid ? static_cast<const uint8*>(global)[i] : 0;
#endif
}

INLINE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
INLINE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Lane 8i + r names row r of matrix i (8 × 8 halves). Lane l receives word l of each matrix, or of
// its transpose.
template <bool TRANSPOSED = false>
INLINE void ldmatrix_x4(uint32 (&words)[4], const void* row) {
#define LOAD(order)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
               : "r"(shared_address(row))                                                  \
               : "memory")
  if constexpr (TRANSPOSED) LOAD(".trans");
  else LOAD("");
#undef LOAD
}

// sum + the dot product of two words' bytes, wrapping.
template <bool X_SIGNED, bool Y_SIGNED>
INLINE uint32 dp4a(uint32 x, uint32 y, uint32 sum) {
#define DOT(types) asm("dp4a." types " %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(y))
  if constexpr (X_SIGNED && Y_SIGNED) DOT("s32.s32");
  else if constexpr (X_SIGNED) DOT("s32.u32");
  else if constexpr (Y_SIGNED) DOT("u32.s32");
  else DOT("u32.u32");
#undef DOT
  return sum;
}

#define MMA_16_BY_8(kind, sum, b0, b1)                                   \
  asm("mma.sync.aligned.m16n8" kind                                      \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(acc[0]), sum(acc[1]), sum(acc[2]), sum(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// A warp's 16×8 accumulators += (16×32 bytes) @ (32×8 bytes), wrapping. TURING takes four steps.
template <bool A_SIGNED, bool B_SIGNED, bool TURING = false>
INLINE void mma_int8(uint32* acc, const uint32 (&a)[4], uint32 b0, uint32 b1) {
#define MMA(types)                                                                             \
  if constexpr (TURING) {                                                                      \
    UNROLL                                                                                     \
    for (int i = 0; i < 4; ++i)                                                                \
      asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
          : "+r"(acc[i % 2 * 2]), "+r"(acc[i % 2 * 2 + 1])                                     \
          : "r"(a[i]), "r"(i < 2 ? b0 : b1));                                                  \
  } else {                                                                                     \
    MMA_16_BY_8("k32.row.col.s32." types ".s32", "+r", b0, b1);                                \
  }
  if constexpr (A_SIGNED && B_SIGNED) {
    MMA("s8.s8")
  } else if constexpr (A_SIGNED) {
    MMA("s8.u8")
  } else if constexpr (B_SIGNED) {
    MMA("u8.s8")
  } else {
    MMA("u8.u8")
  }
#undef MMA
}

// The same for 256 bits. Each sum counts the places where both have a 1.
INLINE void mma_bits(uint32* acc, const uint32 (&a)[4], uint32 b0, uint32 b1) {
  MMA_16_BY_8("k256.row.col.s32.b1.b1.s32.and.popc", "+r", b0, b1);
}

// The same for 16 halves. It truncates as it adds.
template <bool BFLOAT, bool TURING = false>
INLINE void mma_half(float (&acc)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  if constexpr (TURING) {
    UNROLL
    for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
          "{%0, %1, %2, %3};"
          : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
  } else if constexpr (BFLOAT) MMA_16_BY_8("k16.row.col.f32.bf16.bf16.f32", "+f", b[0], b[1]);
  else MMA_16_BY_8("k16.row.col.f32.f16.f16.f32", "+f", b[0], b[1]);
}

INLINE void mma_tf32(float (&acc)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  MMA_16_BY_8("k8.row.col.f32.tf32.tf32.f32", "+f", b[0], b[1]);
}

// A warp's 16×8 accumulators += (16×8 doubles) @ (8×8 doubles).
INLINE void mma_double(double (&acc)[4], const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+d"(acc[0]), "+d"(acc[1]), "+d"(acc[2]), "+d"(acc[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
  UNROLL
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(acc[i % 2 * 2]), "+d"(acc[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(b[i / 2]));
#endif
}

// Both rounded to bfloat16, in one word.
INLINE uint32 bfloat16x2_from(float low, float high) {
  uint32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
