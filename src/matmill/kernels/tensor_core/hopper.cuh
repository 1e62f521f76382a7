// Hopper's own instructions: the tensor memory accelerator (TMA), mbarriers, clusters and wgmma.
#include "../types.cuh"

struct alignas(64) TensorMap {
  uint64 opaque[16];
};

// It lies in shared memory and counts arrivals and bytes. Its phase flips when all have come.
struct Mbarrier {
  uint64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }

  INLINE void arrive_expect_tx(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at the mbarrier that has this address in another block of the cluster.
  INLINE void arrive_remote(int block) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
        "r"(block)
        : "memory");
  }

  INLINE void wait(int phase) {
    asm volatile(
        "{ .reg .pred open; again: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1;"
        "  @!open bra again; }" ::"r"(shared_address(this)),
        "r"(phase)
        : "memory");
  }
};

// Makes new mbarriers visible to TMA and to the cluster's other blocks.
template <int CLUSTER>
INLINE void fence_mbarrier_init_and_sync() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (CLUSTER == 1) __syncthreads();
  else cluster_sync();
}

// For the block's first COUNT threads.
template <int COUNT>
INLINE void named_barrier_sync() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// True in one lane of a warp. The compiler then knows that what follows needs no loop over lanes.
INLINE bool elect_one() {
  uint32 is_elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(is_elected));
  return is_elected;
}

INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies a box to the same place in MULTICAST blocks, and counts its bytes at their mbarriers.
template <int MULTICAST>
INLINE void tma_load(void* to, Mbarrier& full, const TensorMap& map, int x, int y, int z, int w) {
#define LOAD "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS \
  "r"(shared_address(to)), "l"(&map), "r"(shared_address(&full)), "r"(x), "r"(y), "r"(z), "r"(w)
  if constexpr (MULTICAST == 1)
    asm volatile(LOAD " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::OPERANDS : "memory");
  else
    asm volatile(LOAD ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::OPERANDS,
                 "h"(uint16((1 << MULTICAST) - 1))
                 : "memory");
#undef LOAD
#undef OPERANDS
}

// Makes this thread's writes to shared memory visible to TMA. Call it before the barrier that
// precedes tma_store.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void tma_store(const void* from, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
      "r"(shared_address(from)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but PENDING of this thread's commits have read their shared memory.
template <int PENDING>
INLINE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

template <int COUNT>
INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Describes a tile in shared memory: rows of 128 swizzled bytes, in groups of 8. Where they run
// across K (MN-major), 64 rows make a chunk.
INLINE uint64 wgmma_descriptor(const void* tile) {
  constexpr uint64 CHUNK_BYTES = 8192, GROUP_BYTES = 1024, SWIZZLE_128 = 1;
  return (shared_address(tile) & 0x3ffff) / 16 | CHUNK_BYTES / 16 << 16 | GROUP_BYTES / 16 << 32 |
         SWIZZLE_128 << 62;
}

// Stops the compiler moving a use of the accumulators across this point.
template <int N>
INLINE void fence_registers(uint32 (&acc)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(acc[i])::"memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// clang-format off
// PTX wants every accumulator register spelled out.
#define NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, " \
  "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
  "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ACC_4(i) "+r"(acc[i]), "+r"(acc[i + 1]), "+r"(acc[i + 2]), "+r"(acc[i + 3])
#define ACC_16(i) ACC_4(i), ACC_4(i + 4), ACC_4(i + 8), ACC_4(i + 12)
#define ACC_32(i) ACC_16(i), ACC_16(i + 16)
#define ACC_48(i) ACC_32(i), ACC_16(i + 32)
#define ACC_64(i) ACC_32(i), ACC_32(i + 32)
#define ACC_128(i) ACC_64(i), ACC_64(i + 64)
#define WGMMA_OF(cols, count, kind, rest)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols kind " {" NAMES_##count "}, " rest ";" \
               : ACC_##count(0)                                                                 \
               : "l"(a), "l"(b), "n"(int(ACCUMULATE)), "n"(int(A_MN_MAJOR)), "n"(int(B_MN_MAJOR)))
#define WGMMA(kind, rest)                                                                     \
  if constexpr (N == 32) { WGMMA_OF(64, 32, kind, rest("%32, %33, %34", "%35, %36")); }       \
  else if constexpr (N == 48) { WGMMA_OF(96, 48, kind, rest("%48, %49, %50", "%51, %52")); }  \
  else if constexpr (N == 64) { WGMMA_OF(128, 64, kind, rest("%64, %65, %66", "%67, %68")); } \
  else { WGMMA_OF(256, 128, kind, rest("%128, %129, %130", "%131, %132")); }
#define INTEGERS(operands, transposes) operands
#define SINGLES(operands, transposes) operands ", 1, 1"
#define HALVES(operands, transposes) operands ", 1, 1, " transposes

// A warpgroup's 64 × 2N accumulators (+)= the product of 32 bytes of K from each tile. A tile is
// K-major unless it is MN_MAJOR.
template <class X, class Y, bool ACCUMULATE, bool A_MN_MAJOR, bool B_MN_MAJOR, int N>
INLINE void wgmma_async(uint32 (&acc)[N], uint64 a, uint64 b) {
  if constexpr (is_same<X, float16>) { WGMMA("k16.f32.f16.f16", HALVES) }
  else if constexpr (is_same<X, bfloat16>) { WGMMA("k16.f32.bf16.bf16", HALVES) }
  else if constexpr (is_same<X, float32>) { WGMMA("k8.f32.tf32.tf32", SINGLES) }
  else if constexpr (is_same<X, Bit>) { WGMMA("k256.s32.b1.b1.and.popc", INTEGERS) }
  else if constexpr (is_same<X, int8> && is_same<Y, int8>) { WGMMA("k32.s32.s8.s8", INTEGERS) }
  else if constexpr (is_same<X, int8>) { WGMMA("k32.s32.s8.u8", INTEGERS) }
  else if constexpr (is_same<Y, int8>) { WGMMA("k32.s32.u8.s8", INTEGERS) }
  else { WGMMA("k32.s32.u8.u8", INTEGERS) }
}
// clang-format on
