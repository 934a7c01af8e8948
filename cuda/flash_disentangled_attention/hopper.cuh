// The engine for sm_90a: TMA copies tiles, and wgmma multiplies them while the warps go on.
#pragma once

#include "common/tma.cuh"
#include "flash_disentangled_attention/tiles.cuh"

namespace jaxops::flash {

#define JAXOPS_EIGHT(d, i)                                                                    \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define JAXOPS_ACCUMULATOR(d)                                                       \
  JAXOPS_EIGHT(d.values, 0), JAXOPS_EIGHT(d.values, 8), JAXOPS_EIGHT(d.values, 16), \
      JAXOPS_EIGHT(d.values, 24)
// Operand 32 says whether to accumulate.
#define JAXOPS_WGMMA(type, operands, d, ...)                                             \
  asm volatile(                                                                          \
      "{.reg .pred p; setp.ne.b32 p, %32, 0; "                                           \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                        \
      " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21," \
      "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, " operands ";}"                         \
      : JAXOPS_ACCUMULATOR(d)                                                            \
      : __VA_ARGS__)
#define JAXOPS_WGMMA_OF(T, ...)            \
  if constexpr (std::is_same_v<T, half>) { \
    JAXOPS_WGMMA("f16", __VA_ARGS__);      \
  } else {                                 \
    JAXOPS_WGMMA("bf16", __VA_ARGS__);     \
  }

struct Hopper {
  static constexpr int kProducerArrivals = 1;
  // wgmma reads its right operand from shared memory only.
  static constexpr bool kStagesTables = true;

  // An array of the shape [entries, length, heads, head_dim] to copy `rows` rows of at a time.
  struct Tensor {
    CUtensorMap map;

    Tensor() = default;
    Tensor(const Problem& problem, Array array, int length, int rows = kTile) {
      if (!array) return;
      map = tma::tensor_map(array.data,
                            {problem.head_dim, problem.heads, length, problem.entries.size()},
                            {kTile, 1, rows, 1});
    }
  };

  __device__ static void publish() { tma::publish_shared(); }

  __device__ static void copy_panel(void* to, const Tensor& from, int entry, int token, int head,
                                    int channel, Barrier& barrier) {
    if (!is_leader()) return;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(shared_address(to)),
        "l"(&from.map), "r"(channel), "r"(head), "r"(token), "r"(entry), "r"(barrier.address())
        : "memory");
  }

  __device__ static void copy_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
    if (!is_leader()) return;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(barrier.address())
        : "memory");
  }

  // Follows the copies. The barrier completes when they have arrived, and one lane has run `write`.
  template <class Write>
  __device__ static void finish(Barrier& barrier, int bytes, Write write) {
    if (!is_leader()) return;
    write();
    barrier.arrive_expecting(bytes);
  }

  // Starts to copy out 16 rows of a panel, which this warp has written.
  __device__ static void store_rows(const uint16_t* from, const Tensor& to, int entry, int token,
                                    int head, int channel) {
    publish();
    __syncwarp();
    if (is_leader()) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5}], [%0];"
          "cp.async.bulk.commit_group;" ::"r"(shared_address(from)),
          "l"(&to.map), "r"(channel), "r"(head), "r"(token), "r"(entry)
          : "memory");
    }
  }

  // Starts to add a warp's 16 rows to `to`, in `accumulator_order`, as a store from each of two
  // buffers. Atomic instructions would hold up every shared-memory access behind them.
  template <class Buffers>
  __device__ __forceinline__ static void add_rows(float* to, const Accumulator& rows, int lane,
                                                  Buffers buffer) {
    await_stores();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      static_cast<Floats<4>*>(buffer(i / 4))[i % 4 * kWarpSize + lane] = rows.quartet(i);
    }
    publish();
    __syncwarp();
    if (is_leader()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        asm volatile(
            "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 2048;"
            "cp.async.bulk.commit_group;" ::"l"(to + 512 * i),
            "r"(shared_address(buffer(i)))
            : "memory");
      }
    }
  }

  // Waits until all but the last kPending of this warp's stores have read their buffers.
  template <int kPending = 0>
  __device__ static void await_stores() {
    tma::await_stores<kPending>();
    __syncwarp();
  }

  // Puts this warp's earlier stores before its later ones.
  __device__ static void order_stores() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

  // Starts d (+)= a b^T, where both have kPanels panels.
  template <class T, int kPanels, class Left>
  __device__ __forceinline__ static void multiply_transposed(Accumulator& d, const Left& a,
                                                             SharedTile b, bool accumulate) {
    begin(d);
#pragma unroll
    for (int k = 0; k < 4 * kPanels; ++k) {
      step<T, false>(d, a.panel(k / 4), k % 4, descriptor(b.panel(k / 4), k % 4 * 32),
                     accumulate || k);
    }
    wgmma::commit();
  }

  // Starts d (+)= a b, for one panel of b.
  template <class T>
  __device__ __forceinline__ static void multiply(Accumulator& d, const Fragments& a, SharedTile b,
                                                  bool accumulate) {
    begin(d);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      step<T, true>(d, a, k, descriptor(b, k * 16 * 2 * kTile), accumulate || k);
    wgmma::commit();
  }

  // Waits until all but the last kPending products are done. `d` must not be one of those.
  template <int kPending = 0>
  __device__ __forceinline__ static void await(Accumulator& d) {
    asm volatile("wgmma.wait_group.sync.aligned %32;"
                 : JAXOPS_ACCUMULATOR(d)
                 : "n"(kPending)
                 : "memory");
  }

 private:
  __device__ static bool is_leader() {
    int elected;
    asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
    return elected;
  }

  // 128-byte swizzled rows, with 1024 bytes from each eight to the next.
  __device__ static uint64_t descriptor(SharedTile panel, int bytes) {
    const uint32_t low = (panel.address >> 4) + (bytes >> 4) + (64 << 16), high = 64 | 1 << 30;
    return uint64_t{high} << 32 | low;
  }

  __device__ __forceinline__ static void begin(Accumulator& d) {
    asm volatile("wgmma.fence.sync.aligned;" : JAXOPS_ACCUMULATOR(d)::"memory");
  }

  template <class T, bool kSumsRows>
  __device__ __forceinline__ static void step(Accumulator& d, const Fragments& a, int k, uint64_t b,
                                              int accumulate) {
    const Fragment& f = a.parts[k];
    JAXOPS_WGMMA_OF(T, "{%33,%34,%35,%36}, %37, p, 1, 1, %38", d, "r"(accumulate), "r"(f[0]),
                    "r"(f[1]), "r"(f[2]), "r"(f[3]), "l"(b), "n"(int(kSumsRows)))
  }

  template <class T, bool kSumsRows>
  __device__ __forceinline__ static void step(Accumulator& d, SharedTile a, int k, uint64_t b,
                                              int accumulate) {
    JAXOPS_WGMMA_OF(T, "%33, %34, p, 1, 1, 0, %35", d, "r"(accumulate), "l"(descriptor(a, k * 32)),
                    "l"(b), "n"(int(kSumsRows)))
  }
};

#undef JAXOPS_WGMMA_OF
#undef JAXOPS_WGMMA
#undef JAXOPS_ACCUMULATOR
#undef JAXOPS_EIGHT

}  // namespace jaxops::flash
