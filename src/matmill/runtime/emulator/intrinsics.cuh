// CUDA's built-ins, and the names in ../cuda/intrinsics.cuh, for fibers.
#include "../integers.cuh"
#include "fibers.cuh"

#define __global__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define INLINE inline
#define UNROLL
#define NO_UNROLL

inline void __syncthreads() { emulator::wait_at(emulator::block_barrier, emulator::block_size); }
inline void __syncwarp() { emulator::wait_at(emulator::warp_barriers[emulator::running / 32], 32); }

inline int __syncthreads_or(int mine) {
  static int any;
  any |= mine != 0;
  __syncthreads();
  const int result = any;
  __syncthreads();
  any = 0;
  __syncthreads();
  return result;
}

// Shows `mine` to the warp, and returns all 32 lanes' values. Two buffers take turns, so that a
// lane may offer its next value while others still read this one.
template <class T>
const T* share_with_warp(const T& mine) {
  static T values[2][emulator::MOST_THREADS];
  T* turn = values[emulator::warp_barriers[emulator::running / 32].generation % 2];
  turn[emulator::running] = mine;
  __syncwarp();
  return turn + emulator::running / 32 * 32;
}

template <class T>
T __shfl_xor_sync(uint32, T value, int mask) {
  return share_with_warp(value)[emulator::running % 32 ^ mask];
}

inline float __uint_as_float(uint32 bits) { return __builtin_bit_cast(float, bits); }
inline uint32 __float_as_uint(float value) { return __builtin_bit_cast(uint32, value); }
inline int __clzll(uint64 bits) { return bits ? __builtin_clzll(bits) : 64; }
inline uint32 __umulhi(uint32 x, uint32 y) { return uint64(x) * y >> 32; }
inline uint32 __byte_perm(uint32 low, uint32 high, uint32 picks) {
  uint32 word = 0;
  for (int i = 0; i < 4; ++i)
    word |= uint32(uint8((uint64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7))) << 8 * i;
  return word;
}
template <bool X_SIGNED, bool Y_SIGNED>
uint32 dp4a(uint32 x, uint32 y, uint32 sum) {
  for (int bit = 0; bit < 32; bit += 8)
    sum += (X_SIGNED ? int8(x >> bit) : uint8(x >> bit)) *
           (Y_SIGNED ? int8(y >> bit) : uint8(y >> bit));
  return sum;
}
inline int64 llrint(double value) { return __builtin_llrint(value); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

// Fibers switch only at barriers, so nothing comes between the read and the write.
template <class T>
void atomicAdd(T* total, T value) {
  *total += value;
}
template <class T>
void atomicOr(T* total, T value) {
  *total |= value;
}

template <auto CHILD, class... Parameters>
bool launch_child(dim3 blocks, dim3 threads, uint32 shared, Parameters... parameters) {
  const auto child = [=] { CHILD(parameters...); };
  void* copy = emulator::pending < emulator::MOST_PENDING ? malloc(sizeof child) : nullptr;
  if (!copy) return false;
  auto body = [] { (*static_cast<decltype(child)*>(emulator::parameters))(); };
  memcpy(copy, &child, sizeof child);
  emulator::children[emulator::pending++] = {blocks, threads, shared, body, copy};
  return true;
}

inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}

inline void expect_aligned(const void* pointer, int bytes) {
  if (reinterpret_cast<uint64>(pointer) % bytes) emulator::fail("an access was misaligned");
}

template <class T>
T& dynamic_shared() {
  return *reinterpret_cast<T*>(emulator::dynamic_bytes);
}

template <class T>
T* offset_by(T* global, int bytes, int count) {
  return reinterpret_cast<T*>(reinterpret_cast<int64>(global) + int64(bytes) * count);
}

template <class T>
uint32 load_narrow_if(const T* global, bool wanted) {
  uint32 bits = 0;
  if (wanted) expect_aligned(global, sizeof(T)), memcpy(&bits, global, sizeof(T));
  return bits;
}

inline float float_from_half(uint16 bits) {
  const uint32 magnitude = (bits & 0x7fff) << 13;
  const bool special = (bits & 0x7c00) == 0x7c00;
  const float value = __uint_as_float(special ? magnitude | 0x7f800000 : magnitude) * 0x1p112f;
  return bits >> 15 ? -value : value;
}

inline uint16 half_from(double value) {
  const uint16 sign = __builtin_signbit(value) ? 0x8000 : 0;
  const double magnitude = __builtin_fabs(value);
  if (!(magnitude < 65520)) return sign | (value == value ? 0x7c00 : 0x7e00);
  const int exponent = magnitude < 0x1p-14 ? -14 : __builtin_ilogb(magnitude);
  const int significand = __builtin_nearbyint(__builtin_ldexp(magnitude, 10 - exponent));
  return sign | (((exponent + 14) << 10) + significand);
}

inline uint16 bfloat_from(float value) { return round_to_bfloat(__float_as_uint(value)); }

// A copy lands only when it is waited for, so that a missing wait shows.
struct PendingCopies {
  struct {
    void* to;
    const void* from;
    int bytes, valid, group;
  } copies[512];
  int count, group;
};
static PendingCopies pending_copies[emulator::MOST_THREADS];

template <int BYTES, bool PREFETCH_L2 = false>
void cp_async(void* shared, const void* global, int valid = BYTES) {
  expect_aligned(shared, BYTES), expect_aligned(global, BYTES);
  PendingCopies& mine = pending_copies[emulator::running];
  if (mine.count == 512) emulator::fail("a thread has over 512 copies in flight");
  memset(shared, 0xff, BYTES);
  mine.copies[mine.count++] = {shared, global, BYTES, valid, mine.group};
}

inline void cp_async_commit() { ++pending_copies[emulator::running].group; }

template <int PENDING>
void cp_async_wait() {
  PendingCopies& mine = pending_copies[emulator::running];
  int kept = 0;
  for (int i = 0; i < mine.count; ++i) {
    const auto copy = mine.copies[i];
    if (copy.group >= mine.group - PENDING) mine.copies[kept++] = copy;
    else memcpy(memset(copy.to, 0, copy.bytes), copy.from, copy.valid);
  }
  mine.count = kept;
}

inline void ldmatrix_x4(uint32 (&words)[4], const void* row) {
  struct Row {
    uint32 words[4];
  };
  expect_aligned(row, sizeof(Row));
  const Row* rows = share_with_warp(*static_cast<const Row*>(row));
  const int lane = emulator::running % 32;
  for (int i = 0; i < 4; ++i) words[i] = rows[8 * i + lane / 4].words[lane % 4];
}

// Calls each(sum's index, word of a, word of b) for this lane's share of a warp's 16×8 product, 8
// words deep. The PTX manual gives this layout for mma.m16n8k32, m16n8k16 and m16n8k8 alike.
template <class Word, class Each>
void for_each_pair(const Word (&a)[4], Word b0, Word b1, Each each) {
  struct Fragments {
    Word a[4], b[2];
  };
  const Fragments* lanes = share_with_warp(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int lane = emulator::running % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4, lower = i / 2, col = lane % 4 * 2 + i % 2;
    for (int word = 0; word < 8; ++word)
      each(i, lanes[4 * row + word % 4].a[lower + word / 4 * 2],
           lanes[4 * col + word % 4].b[word / 4]);
  }
}

template <bool A_SIGNED, bool B_SIGNED>
void mma_int8(uint32* acc, const uint32 (&a)[4], uint32 b0, uint32 b1) {
  for_each_pair(a, b0, b1, [&](int i, uint32 x, uint32 y) {
    acc[i] = dp4a<A_SIGNED, B_SIGNED>(x, y, acc[i]);
  });
}

// It truncates, as tensor cores do, though only once.
template <bool BFLOAT>
void mma_half(float (&acc)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  const auto value = [](uint16 bits) -> double {
    return BFLOAT ? __uint_as_float(uint32(bits) << 16) : float_from_half(bits);
  };
  double totals[4] = {acc[0], acc[1], acc[2], acc[3]};
  for_each_pair(a, b[0], b[1], [&](int i, uint32 x, uint32 y) {
    totals[i] += value(x) * value(y) + value(x >> 16) * value(y >> 16);
  });
  for (int i = 0; i < 4; ++i) {
    acc[i] = totals[i];
    if (__builtin_isfinite(acc[i]) && __builtin_fabs(acc[i]) > __builtin_fabs(totals[i]))
      acc[i] = __builtin_nextafterf(acc[i], 0);
  }
}

inline void mma_double(double (&acc)[4], const double (&a)[4], const double (&b)[2]) {
  for_each_pair(a, b[0], b[1], [&](int i, double x, double y) { acc[i] = fma(x, y, acc[i]); });
}

inline uint32 bfloat16x2_from(float low, float high) {
  return bfloat_from(low) | uint32(bfloat_from(high)) << 16;
}
