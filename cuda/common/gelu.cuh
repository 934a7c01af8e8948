// The GELU in its erf form, and its slope.
#pragma once

#include "common/vector.cuh"

namespace jaxops {

// The normal distribution function, in under half the instructions of erff. The polynomial is a
// minimax fit to log2 of the tail. It puts both this and z times it within 3.5e-8, and goes on
// falling past |z| = 6, where the fit ends.
__device__ __forceinline__ float normal_distribution(float z) {
  constexpr float kFromHighest[] = {-1.4443546e-6f, 2.3536628e-5f, -1.15445975e-4f,
                                    -2.9489512e-4f, 7.2497786e-3f, -5.2608658e-2f,
                                    -0.45917758f,   -1.1511079f,   -1};
  float exponent = kFromHighest[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) exponent = fmaf(exponent, fabsf(z), kFromHighest[i]);
  const float tail = fast_exp2(exponent);
  return z > 0 ? 1 - tail : tail;
}

__device__ __forceinline__ float gelu(float z) { return z * normal_distribution(z); }

__device__ __forceinline__ float gelu_slope(float z) {
  constexpr float kLog2Peak = -1.32574806f;  // of the density
  return normal_distribution(z) + z * fast_exp2(kLog2Peak - 0.72134752f * z * z);
}

}  // namespace jaxops
