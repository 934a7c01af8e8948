// A queue in shared memory, which a producer warp fills while consumer warps read it.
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

template <int kSlots>
struct RingBarriers {
  Barrier full[kSlots], empty[kSlots];

  __device__ void init(int producer_arrivals, int consumer_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(producer_arrivals);
      empty[slot].init(consumer_warps);
    }
  }
};

// One warp's place in a ring. Every consumer warp waits for every slot, and releases it, in order.
template <class Slot, int kSlots>
class Ring {
 public:
  __device__ Ring(Slot (&slots)[kSlots], RingBarriers<kSlots>& barriers)
      : slots_(slots), barriers_(barriers) {}

  // For the producer: waits for a free slot, and calls `fill(slot, barrier to complete)`.
  template <class Fill>
  __device__ __forceinline__ void push(Fill fill) {
    barriers_.empty[index_].wait(parity_ ^ 1);
    fill(slots_[index_], barriers_.full[index_]);
    advance();
  }

  // For consumers: the slot that is `ahead` after the oldest one that they hold.
  __device__ __forceinline__ Slot& operator[](int ahead) const { return slots_[wrapped(ahead)]; }

  __device__ __forceinline__ Slot& wait(int ahead = 0) const {
    barriers_.full[wrapped(ahead)].wait(parity_ ^ (index_ + ahead >= kSlots));
    return (*this)[ahead];
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) barriers_.empty[index_].arrive();
    advance();
  }

 private:
  __device__ int wrapped(int ahead) const {
    return ahead > 0 && index_ + ahead >= kSlots ? index_ + ahead - kSlots : index_ + ahead;
  }

  __device__ void advance() {
    if (++index_ == kSlots) index_ = 0, parity_ ^= 1;
  }

  Slot* slots_;
  RingBarriers<kSlots>& barriers_;
  int index_ = 0, parity_ = 0;
};

}  // namespace jaxops::flash
