// Barriers in shared memory, which count both arriving threads and the bytes that TMA delivers.
#pragma once

#include <cstdint>

namespace jaxops {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

struct Barrier {
  uint64_t state;

  __device__ uint32_t address() const { return shared_address(this); }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(address()) : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster. It publishes no writes to that block,
  // so it can only say that reads are over. From sm_90 on.
  __device__ void arrive_in(int block) {
    asm volatile(
        "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(address()),
        "r"(block)
        : "memory");
  }

  // Arrives, and makes the phase last until TMA has delivered `bytes` more. From sm_90 on.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Writes `value` to the twin of `to` in a block of the cluster, where this barrier's twin counts
  // its bytes as it does TMA's. The reader must call `wait_for_cluster`. From sm_90 on.
  __device__ void send(int block, float4* to, float4 value) {
    asm volatile(
        "{.reg .b32 to, twin; mapa.shared::cluster.u32 to, %0, %2; "
        "mapa.shared::cluster.u32 twin, %1, %2; "
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, "
        "[twin];}" ::"r"(shared_address(to)),
        "r"(address()), "r"(block), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
        : "memory");
  }

  // Makes the phase last until this thread's earlier cp.async copies have arrived.
  __device__ void expect_chunks() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns once the phase of this parity is over.
  __device__ __forceinline__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define JAXOPS_WAIT "mbarrier.try_wait"
#else
#define JAXOPS_WAIT "mbarrier.test_wait"
#endif
    asm volatile("{.reg .pred done; RETRY: " JAXOPS_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra RETRY;}" ::"r"(address()),
                 "r"(parity)
                 : "memory");
#undef JAXOPS_WAIT
  }

  // The same, and then sees what other blocks of the cluster have sent. From sm_90 on.
  __device__ __forceinline__ void wait_for_cluster(int parity) {
    asm volatile(
        "{.reg .pred done; RETRY: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, "
        "[%0], %1; @!done bra RETRY;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

// Named barriers, on which kThreads of a block's threads meet. Number 0 is `__syncthreads`.
template <int kThreads>
__device__ __forceinline__ void sync_named(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void arrive_named(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

// All threads of a cluster wait here, and may then use each other's new barriers. From sm_90 on.
__device__ __forceinline__ void share_barriers_with_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

}  // namespace jaxops
