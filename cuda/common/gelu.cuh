// The GELU in its erf form with its slope, and its two kin that are made of a sigmoid.
#pragma once

#include "common/vector.cuh"

namespace jaxops {

// The most that the normal distribution function, or z times it, is off by.
enum class Accuracy {
  kFloat32,  // 3.5e-8
  kHalf,     // 6.5e-7, for 16-bit results where each instruction counts
};

// The coefficients start at the highest power.
template <class... Lower>
__device__ __forceinline__ float polynomial(float x, float value, Lower... lower) {
  ((value = fmaf(value, x, lower)), ...);
  return value;
}

// The normal distribution beyond |z|, in under half the instructions of erff. Each polynomial is a
// minimax fit to log2 of that, and goes on falling however large z is.
template <Accuracy kAccuracy>
__device__ __forceinline__ float normal_tail(float z) {
  return fast_exp2(kAccuracy == Accuracy::kFloat32
                       ? polynomial(fabsf(z), -1.4443546e-6f, 2.3536628e-5f, -1.15445975e-4f,
                                    -2.9489512e-4f, 7.2497786e-3f, -5.2608658e-2f, -0.45917758f,
                                    -1.1511079f, -1.f)
                       : polynomial(fabsf(z), -5.00263014e-4f, 7.28240258e-3f, -5.23433013e-2f,
                                    -0.459414013f, -1.15105208f, -1.00000185f));
}

template <Accuracy kAccuracy = Accuracy::kFloat32>
__device__ __forceinline__ float normal_distribution(float z) {
  const float tail = normal_tail<kAccuracy>(z);
  return z > 0 ? 1 - tail : tail;
}

template <Accuracy kAccuracy = Accuracy::kFloat32>
__device__ __forceinline__ float gelu(float z) {
  return z * normal_distribution<kAccuracy>(z);
}

// An instruction shorter, but NaN at infinity.
__device__ __forceinline__ float finite_gelu(float z) {
  return fmaf(-fabsf(z), normal_tail<Accuracy::kHalf>(z), fmaxf(z, 0));
}

template <Accuracy kAccuracy = Accuracy::kFloat32>
__device__ __forceinline__ float gelu_slope(float z) {
  constexpr float kLog2Peak = -1.32574806f;  // of the density
  return normal_distribution<kAccuracy>(z) + z * fast_exp2(kLog2Peak - 0.72134752f * z * z);
}

// z / (1 + 2^(-z slope))
__device__ __forceinline__ float times_sigmoid(float z, float slope) {
  float sigmoid;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + fast_exp2(-z * slope)));
  return z * sigmoid;
}

__device__ __forceinline__ float silu(float z) { return times_sigmoid(z, kLog2E); }

__device__ __forceinline__ float tanh_gelu(float z) {
  constexpr float kLinear = kLog2E * 1.59576912f;  // 2 sqrt(2 / pi)
  return times_sigmoid(z, polynomial(z * z, kLinear * 0.044715f, kLinear));
}

}  // namespace jaxops
