// A barrier in shared memory.
#pragma once

#include "flash_disentangled_attention/tiles.cuh"

namespace jaxops::flash {

struct Barrier {
  uint64_t state;

  __device__ uint32_t address() const { return shared_address(this); }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(address()) : "memory");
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
};

}  // namespace jaxops::flash
