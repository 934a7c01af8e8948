// Rounding to e4m3, which only kernels that run on Hopper do.
#pragma once

#include "common/vector.cuh"

namespace jaxops {

struct float8 {
  static constexpr float kLargest = 448;
  uint8_t bits;
};

// To nearest, ties to even. It saturates, and NaN stays NaN.
__device__ __forceinline__ uint16_t pack_float8(float low, float high) {
  uint16_t pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
  __trap();
#endif
  return pair;
}

// The largest magnitude in a row, or NaN if it has one, and the scale that follows from that.
struct RowScale {
  float largest = 0x1p-100f;

  __device__ __forceinline__ void cover(float value) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  }
  __device__ float scale() const { return largest * (1 / float8::kLargest); }
  __device__ float inverse() const { return __fdividef(float8::kLargest, largest); }
};

template <int N>
__device__ __forceinline__ void store(float8* to, const Floats<N>& values) {
  Vector<uint32_t, N / 4> words;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    words[i / 4] = pack_float8(values[i], values[i + 1]) |
                   uint32_t{pack_float8(values[i + 2], values[i + 3])} << 16;
  }
  store_whole(to, words);
}

}  // namespace jaxops
