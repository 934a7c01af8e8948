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

template <int kCount>
struct Barriers {
  Barrier items[kCount];

  __device__ void init(int arrivals) {
    for (Barrier& barrier : items) barrier.init(arrivals);
  }
};

// One warp's place in a ring. The producer acquires each slot in turn, and every consumer warp
// releases each in turn. That a slot is filled is for the ring's user to signal.
//
// With kReadByLanes each lane releases for itself, which is the order that racecheck can follow.
// Slots that only wgmma reads need one arrival a warp.
template <class Slot, int kSlots, bool kReadByLanes>
class Ring {
 public:
  static constexpr int kArrivalsPerWarp = kReadByLanes ? kWarpSize : 1;

  __device__ Ring(Slot (&slots)[kSlots], Barriers<kSlots>& released)
      : slots_(slots), released_(released) {}

  __device__ __forceinline__ Slot& acquire() {
    released_.items[index_].wait(lap_parity_ ^ 1);
    Slot& slot = slots_[index_];
    advance();
    return slot;
  }

  // The slot that is `ahead` after the oldest one that this warp has not released.
  __device__ __forceinline__ Slot& operator[](int ahead) const {
    return slots_[ahead > 0 && index_ + ahead >= kSlots ? index_ + ahead - kSlots : index_ + ahead];
  }

  __device__ __forceinline__ void release() {
    if (kReadByLanes || threadIdx.x % kWarpSize == 0) released_.items[index_].arrive();
    advance();
  }

  __device__ int lap_parity() const { return lap_parity_; }

 private:
  __device__ void advance() {
    if (++index_ == kSlots) index_ = 0, lap_parity_ ^= 1;
  }

  Slot* slots_;
  Barriers<kSlots>& released_;
  int index_ = 0, lap_parity_ = 0;
};

}  // namespace jaxops::flash
