// Hopper's tensor cores, which a warpgroup of four warps drives. Only sm_90a has them.
#pragma once

#include <type_traits>

#include "common/fp8.cuh"
#include "common/fragment.cuh"

namespace jaxops::wgmma {

constexpr int kGroupThreads = 4 * kWarpSize;

// The bits that are left out number the blocks of a cluster.
__device__ __forceinline__ uint32_t address_in_block(const void* pointer) {
  return shared_address(pointer) & 0x3ffff;
}

// An operand in shared memory, as TMA leaves it: panels of swizzled rows. It starts `offset` bytes
// past `address`, which in a cluster must be an `address_in_block`. `panel_bytes` matters only if
// one instruction reads across panels.
template <int kRowBytes = 128>
__device__ __forceinline__ uint64_t descriptor(uint32_t address, int offset,
                                               int panel_bytes = 1024) {
  static_assert(kRowBytes == 128 || kRowBytes == 64);
  constexpr uint32_t kEightRows = 8 * kRowBytes >> 4, kSwizzle = 128u / kRowBytes << 30;
  return uint64_t{kEightRows | kSwizzle} << 32 |
         (address >> 4) + (offset >> 4) + (panel_bytes << 12);
}

// Comes before a run of matmuls, and `commit` after it.
__device__ __forceinline__ void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until all but the last kPending runs are done.
template <int kPending>
__device__ __forceinline__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving a use of an accumulator across a `fence` or a `wait`.
template <int kCount>
__device__ __forceinline__ void pin(float (&d)[kCount]) {
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

// Opens a run of matmuls into `d`.
template <int kCount>
__device__ __forceinline__ void begin(float (&d)[kCount]) {
  pin(d);
  fence();
}

// Waits until all but the last kPending runs are done. The one into `d` must not be among those.
template <int kPending, int kCount>
__device__ __forceinline__ void await(float (&d)[kCount]) {
  wait<kPending>();
  pin(d);
}

// A warpgroup gives registers up, or waits for those that others have given up.
template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

#define JAXOPS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JAXOPS_16(i) JAXOPS_4(i), JAXOPS_4(i + 4), JAXOPS_4(i + 8), JAXOPS_4(i + 12)
#define JAXOPS_32(i) JAXOPS_16(i), JAXOPS_16(i + 16)
#define JAXOPS_64 JAXOPS_32(0), JAXOPS_32(32)
#define JAXOPS_96 JAXOPS_64, JAXOPS_32(64)
#define JAXOPS_128 JAXOPS_96, JAXOPS_32(96)
#define JAXOPS_N32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JAXOPS_N64 JAXOPS_N32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JAXOPS_N128                                                   \
  JAXOPS_N64                                                          \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JAXOPS_N192                                                   \
  JAXOPS_N128                                                         \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define JAXOPS_N256                                                               \
  JAXOPS_N192                                                                     \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define JAXOPS_WGMMA(type, k, n, operands, accumulates, ...)                            \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " accumulates                             \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." type "." type \
               " {" JAXOPS_N##n "}, " operands ";}"                                     \
               : __VA_ARGS__)
#define JAXOPS_WGMMA_IF(n, ...)                                 \
  if constexpr (2 * kCount == n && std::is_same_v<T, half>)     \
    JAXOPS_WGMMA("f16", 16, n, __VA_ARGS__);                    \
  if constexpr (2 * kCount == n && std::is_same_v<T, bfloat16>) \
  JAXOPS_WGMMA("bf16", 16, n, __VA_ARGS__)
#define JAXOPS_INPUTS(...) "r"(int(accumulate)), "l"(b), "n"(int(kOrder)), __VA_ARGS__

// How the right operand of a matmul lies in shared memory.
enum Order { kColumnMajor, kRowMajor };

// Starts d (+)= a b, for row-major a [64, 16] and b [16, 2 kCount]. Each warp has 16 rows of d. A
// thread has two of those, 8 apart, and in each a pair of columns out of every 8. In 8 bits the
// depth is 32, and the sums keep only about 14 bits.
template <class T, Order kOrder, int kCount>
__device__ __forceinline__ void multiply(float (&d)[kCount], uint64_t a, uint64_t b,
                                         bool accumulate) {
  static_assert(kCount % 32 == 0 && kCount <= 128, "b has one to four panels");
  JAXOPS_WGMMA_IF(64, "%35, %33, p, 1, 1, 0, %34", "%32", JAXOPS_32(0) : JAXOPS_INPUTS("l"(a)));
  JAXOPS_WGMMA_IF(128, "%67, %65, p, 1, 1, 0, %66", "%64", JAXOPS_64 : JAXOPS_INPUTS("l"(a)));
  JAXOPS_WGMMA_IF(192, "%99, %97, p, 1, 1, 0, %98", "%96", JAXOPS_96 : JAXOPS_INPUTS("l"(a)));
  JAXOPS_WGMMA_IF(256, "%131, %129, p, 1, 1, 0, %130", "%128", JAXOPS_128 : JAXOPS_INPUTS("l"(a)));
  if constexpr (std::is_same_v<T, float8>) {
    static_assert(kCount <= 96, "in 8 bits b has up to three panels");
    static_assert(kOrder == kColumnMajor, "wgmma cannot transpose bytes");
    if constexpr (kCount == 32) {
      JAXOPS_WGMMA("e4m3", 32, 64, "%35, %33, p, 1, 1", "%32",
                   JAXOPS_32(0) : JAXOPS_INPUTS("l"(a)));
    } else if constexpr (kCount == 64) {
      JAXOPS_WGMMA("e4m3", 32, 128, "%67, %65, p, 1, 1", "%64", JAXOPS_64 : JAXOPS_INPUTS("l"(a)));
    } else {
      JAXOPS_WGMMA("e4m3", 32, 192, "%99, %97, p, 1, 1", "%96", JAXOPS_96 : JAXOPS_INPUTS("l"(a)));
    }
  }
}

// The same with each warp's rows of a in registers.
template <class T, Order kOrder, int kCount>
__device__ __forceinline__ void multiply(float (&d)[kCount], const Fragment& a, uint64_t b,
                                         bool accumulate) {
  static_assert(kCount == 16 || kCount == 32, "b has one panel, or the left half of one");
  JAXOPS_WGMMA_IF(32, "{%19,%20,%21,%22}, %17, p, 1, 1, %18", "%16",
                  JAXOPS_16(0) : JAXOPS_INPUTS("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])));
  JAXOPS_WGMMA_IF(64, "{%35,%36,%37,%38}, %33, p, 1, 1, %34", "%32",
                  JAXOPS_32(0) : JAXOPS_INPUTS("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])));
}

#undef JAXOPS_INPUTS
#undef JAXOPS_WGMMA_IF
#undef JAXOPS_WGMMA
#undef JAXOPS_N256
#undef JAXOPS_N192
#undef JAXOPS_N128
#undef JAXOPS_N64
#undef JAXOPS_N32
#undef JAXOPS_128
#undef JAXOPS_96
#undef JAXOPS_64
#undef JAXOPS_32
#undef JAXOPS_16
#undef JAXOPS_4

}  // namespace jaxops::wgmma
