// Kernels whose every bit the emulator and a GPU must agree on. Each of 128 threads reads random
// words from `in`, and writes up to 256 to `out`.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using u32 = unsigned;
using u64 = unsigned long long;

#define KERNEL(name) extern "C" __global__ void name(const u32* in, u32* out)
#define START                                                        \
  const int t = threadIdx.x;                                         \
  const u32 a = in[t], b = in[128 + t], c = in[256 + t], s = c % 70; \
  out += 256 * t
#define PUT(value) *out++ = u32(value)
#define PUT64(value) PUT(u64(value)), PUT(u64(value) >> 32)
#define PTX(text, x, y, z)                                     \
  asm volatile(text : "=r"(*out++) : "r"(x), "r"(y), "r"(z))

KERNEL(integers) {
  START;
  const int i = a, j = b;
  const u64 x = u64(a) << 32 | b, y = u64(c) << s % 32;
  PUT(a * b + c), PUT(__umulhi(a, b)), PUT(__mulhi(i, j)), PUT64((long long)i * j);
  PUT64(__umul64hi(x, y)), PUT64(__mul64hi(x, y)), PUT(__mul24(i, j)), PUT(__umul24(a, b));
  PUT(a / (s + 1)), PUT(i / int(s + 1)), PUT(i % int(s + 1)), PUT64(x / (y | 1)), PUT64(x % (y | 1));
  PUT(min(i, j)), PUT(max(a, b)), PUT(abs(i)), PUT(__popc(a)), PUT(__popcll(x)), PUT(__clz(a >> s % 32));
  PUT(__clzll(y)), PUT(__ffs(a << s % 32)), PUT(__brev(a)), PUT(__byte_perm(a, b, c));
  PUT(__funnelshift_l(a, b, s)), PUT(__funnelshift_rc(a, b, s)), PUT(__dp4a(i, j, int(c)));
  PUT(__dp4a(a, b, c)), PUT(__dp2a_lo(i, j, int(c))), PUT(__dp2a_hi(a, b, c));
  PUT(short(a)), PUT((signed char)b * (unsigned char)c);
  const unsigned __int128 wide = ((unsigned __int128)x << 64 | y) * x - y;
  PUT64(wide), PUT64(wide >> 64);
  PTX("shl.b32 %0, %1, %2;", a, s, 0); PTX("shr.s32 %0, %1, %2;", a, s, 0);
  PTX("shr.u32 %0, %1, %2;", a, s, 0); PTX("prmt.b32 %0, %1, %2, %3;", a, b, c);
  PTX("bfe.u32 %0, %1, %2, %3;", a, s % 40, b % 40); PTX("bfe.s32 %0, %1, %2, %3;", a, s % 40, b % 40);
  PTX("bfi.b32 %0, %1, %2, %3, 9;", a, b, s % 40); PTX("lop3.b32 %0, %1, %2, %3, 0xCA;", a, b, c);
  PTX("bfind.s32 %0, %1;", a, 0, 0); PTX("bfind.shiftamt.u32 %0, %1;", a >> s % 32, 0, 0);
  PTX("cvt.sat.s8.s32 %0, %1;", i >> 22, 0, 0); PTX("cvt.sat.u16.s32 %0, %1;", i >> 14, 0, 0);
  PTX("{ .reg .u32 x; add.cc.u32 x, %1, %2; addc.u32 %0, %3, 0; }", a, b, c);
  PTX("{ .reg .u32 x; sub.cc.u32 x, %1, %2; subc.u32 %0, %3, 0; }", a, b, c);
  PTX("{ .reg .u32 x; mad.lo.cc.u32 x, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0; }", a, b, c);
}

KERNEL(floats) {
  START;
  const float x = int(a) * 0x1p-28f, y = int(b) * 0x1p-20f, tiny = x * 0x1p-16f, huge = y * 40;
  const double z = __dmul_rn(x, 1.1);
#define FLOAT(value) PUT(__float_as_uint(value))
  FLOAT(__fadd_rn(x, y)), FLOAT(__fmul_rn(x, y)), FLOAT(fmaf(x, y, x)), FLOAT(__fdiv_rn(x, y));
  FLOAT(__fadd_rz(x, y)), FLOAT(__fmul_ru(x, y)), FLOAT(__fmul_rd(x, y)), FLOAT(__fsqrt_rn(fabsf(y)));
  FLOAT(fminf(x, y)), FLOAT(fmaxf(x, NAN)), FLOAT(floorf(y)), FLOAT(rintf(y)), FLOAT(copysignf(x, y));
  FLOAT(__saturatef(x)), FLOAT(float(a)), FLOAT(__int2float_rz(a)), FLOAT(float(z)), FLOAT(__double2float_rd(z));
  PUT(__float2int_rn(y)), PUT(__float2uint_rz(y)), PUT(__float2int_rz(y * 0x1p22f)), PUT64(__double2ll_rn(z * 1e9));
  PUT64(__double_as_longlong(fma(z, z, double(y)))), PUT(x < y), PUT(!(x >= NAN));
  for (const float v : {x, tiny, huge}) {
    PUT(__half_as_ushort(__float2half(v))), PUT(__half_as_ushort(__float2half_rz(v)));
    PUT(__half_as_ushort(__float2half_ru(v))), PUT(__bfloat16_as_ushort(__float2bfloat16(v)));
    FLOAT(__half2float(__float2half(v)));
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(*out++) : "f"(v));
  }
  const half2 p = __floats2half2_rn(x, y), q = __floats2half2_rn(tiny, x);
  for (const half2 v : {__hadd2_rn(p, q), __hmul2_rn(p, q), __hfma2(p, q, p), __hmax2(p, q), __hlt2(p, q)})
    PUT(reinterpret_cast<const u32&>(v));
  const __nv_bfloat162 r = __floats2bfloat162_rn(x, y), product = __hfma2(r, r, r);
  PUT(reinterpret_cast<const u32&>(product)), PUT(__half2int_rn(p.y)), PUT(__half_as_ushort(__int2half_rn(s * 99)));
}

KERNEL(warps) {
  START;
  __shared__ u32 totals[4];
  PUT(__shfl_sync(~0u, a, b)), PUT(__shfl_sync(~0u, a, s, 8)), PUT(__shfl_up_sync(~0u, a, 3, 16));
  PUT(__shfl_down_sync(~0u, a, 5)), PUT(__shfl_xor_sync(~0u, a, 6, 4)), PUT(__ballot_sync(~0u, a & 1));
  PUT(__any_sync(~0u, s == 1)), PUT(__all_sync(~0u, s != 1)), PUT(__match_any_sync(~0u, a % 3));
  PUT(__reduce_add_sync(~0u, a)), PUT(__reduce_min_sync(~0u, int(a))), PUT(__reduce_xor_sync(~0u, a));
  PUT(t % 32 < 16 ? __ballot_sync(0xffff, b & 1) : __shfl_xor_sync(0xffff0000, a, 1));
  if (t < 4) totals[t] = 0;
  PUT(__syncthreads_count(a & 1)), PUT(__syncthreads_or(s == 0)), PUT(__syncthreads_and(s != 0));
  atomicAdd(totals, a), atomicMax(totals + 1, a), atomicXor(totals + 2, b), atomicInc(totals + 3, 50);
  __syncthreads();
  PUT(totals[t % 4]);
}

// Two small whole numbers as halves, whose sums are exact.
__device__ u32 halves(u32 bits) {
  const half2 pair = __floats2half2_rn(int(bits % 9) - 4, int(bits / 9 % 9) - 4);
  return reinterpret_cast<const u32&>(pair);
}

KERNEL(mma) {
  START;
  __shared__ alignas(128) u32 tile[4][256];
  for (int i = t; i < 1024; i += 128) tile[i / 256][i % 256] = halves(in[i]);
  __syncthreads();
  const u32 row = __cvta_generic_to_shared(&tile[t / 32][t % 32 * 8]);
  u32 x[4], y[2], d[4];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(row));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(y[0]), "=r"(y[1]) : "r"(row + 16));
#define MMA(kind, p, q, r, u, v, w, start)                                                     \
  d[0] = d[1] = d[2] = d[3] = start;                                                           \
  asm("{ .reg .b32 d<4>; mov.b32 d0, %0; mov.b32 d1, %1; mov.b32 d2, %2; mov.b32 d3, %3;"      \
      "mma.sync.aligned." kind " {d0, d1, d2, d3}, {%4, %5, %6, %7}, {%8, %9}, {d0, d1, d2, d3};" \
      "mov.b32 %0, d0; mov.b32 %1, d1; mov.b32 %2, d2; mov.b32 %3, d3; }"                      \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                         \
      : "r"(p), "r"(q), "r"(r), "r"(u), "r"(v), "r"(w));                                       \
  PUT(d[0]), PUT(d[1]), PUT(d[2]), PUT(d[3])
  MMA("m16n8k16.row.col.f32.f16.f16.f32", x[0], x[1], x[2], x[3], y[0], y[1], __float_as_uint(s));
  MMA("m16n8k32.row.col.s32.s8.u8.s32", a, b, c, a * b, b * c, a * c, c);
  MMA("m16n8k64.row.col.s32.u4.s4.s32", a, b, c, a * b, b * c, a * c, c);
  const auto whole = [](u32 bits) { return __float_as_uint(bits % 50); };
  MMA("m16n8k8.row.col.f32.tf32.tf32.f32", whole(a), whole(b), whole(c), whole(s), whole(~a), whole(~b), 0);
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%3, %2};" : "=r"(d[0]), "=r"(d[1]) : "r"(x[0]), "r"(x[1]), "r"(y[0]));
  PUT(d[0]), PUT(d[1]);
  __syncwarp();
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(a), "r"(b) : "memory");
  __syncwarp();
  for (int i = 0; i < 8; ++i) PUT(tile[t / 32][t % 32 * 8 + i]);
}

template <int M, int N, class OrderOfA, class OrderOfB>
__device__ void warp_product(const half* tile, float* out) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, M, N, 16, half, OrderOfA> a;
  fragment<matrix_b, M, N, 16, half, OrderOfB> b;
  fragment<accumulator, M, N, 16, float> c;
  fill_fragment(c, 1), load_matrix_sync(a, tile, 32), load_matrix_sync(b, tile + 1024, 32);
  mma_sync(c, a, b, c);
  store_matrix_sync(out, c, 32, M == 16 ? mem_row_major : mem_col_major);
}

KERNEL(wmma) {
  using namespace nvcuda::wmma;
  __shared__ alignas(128) u32 tile[1024];
  for (int i = threadIdx.x; i < 1024; i += 128) tile[i] = halves(in[i]);
  __syncthreads();
  const half* operands = reinterpret_cast<half*>(tile);
  float* mine = reinterpret_cast<float*>(out) + threadIdx.x / 32 * 8192;
  warp_product<16, 16, row_major, col_major>(operands, mine);
  warp_product<32, 8, col_major, row_major>(operands, mine + 1024);
  warp_product<8, 32, row_major, row_major>(operands, mine + 2048);
}

// Each way of swizzling, with K along the tiles' rows and across them.
KERNEL(wgmma) {
  START;
  __shared__ alignas(1024) u32 tile[8192];
  for (int i = t; i < 8192; i += 128) tile[i] = halves(in[i]);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  const u32 start = __cvta_generic_to_shared(tile);
  for (u64 mode = 0; mode < 4; ++mode) {
    const u64 x = start / 16 | u64(2048 / 16) << 16 | u64(1024 / 16) << 32 | mode << 62, y = x + 1024;
    u32 d[8];
#define WGMMA(kind, operands)                                                                   \
  for (u32& each : d) each = 0;                                                                 \
  asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned." kind                   \
               " {%0, %1, %2, %3, %4, %5, %6, %7}, " operands                                   \
               "; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"            \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]), "+r"(d[6]), "+r"(d[7]) \
               : "l"(x), "l"(y), "r"(halves(a)), "r"(halves(b)), "r"(halves(c)), "r"(halves(s)) \
               : "memory");                                                                     \
  for (u32 each : d) PUT(each)
    WGMMA("m64n16k32.s32.s8.u8", "%8, %9, 1");
    WGMMA("m64n16k16.f32.f16.f16", "%8, %9, 1, 1, 1, 0, 0");
    WGMMA("m64n16k16.f32.f16.f16", "%8, %9, 1, 1, 1, 1, 1");
    WGMMA("m64n16k16.f32.f16.f16", "{%10, %11, %12, %13}, %9, 1, 1, 1, 1");
  }
}
