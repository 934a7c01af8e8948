// Short vectors, and wide loads and stores that convert to and from float32.
//
// Loading and converting are separate steps, so that a kernel can put all its loads in flight
// before it waits for the first.
#pragma once

#include <type_traits>

#include "common/launch.cuh"

namespace jaxops {

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T items[N];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

template <int N>
using Floats = Vector<float, N>;

// The vector of `element(0)` to `element(N - 1)`.
template <int N, class Element>
__device__ __forceinline__ Floats<N> generate(Element element) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = element(i);
  return result;
}

template <int N>
__device__ __forceinline__ Floats<N> operator+(const Floats<N>& a, const Floats<N>& b) {
  return generate<N>([&](int i) { return a[i] + b[i]; });
}

template <int N>
__device__ __forceinline__ Floats<N> operator*(const Floats<N>& a, const Floats<N>& b) {
  return generate<N>([&](int i) { return a[i] * b[i]; });
}

template <int N>
__device__ __forceinline__ Floats<N> operator*(const Floats<N>& a, float b) {
  return generate<N>([&](int i) { return a[i] * b; });
}

template <int N>
__device__ __forceinline__ Floats<N> operator-(const Floats<N>& a, float b) {
  return generate<N>([&](int i) { return a[i] - b; });
}

template <int N>
__device__ __forceinline__ float total(const Floats<N>& a) {
  float sum = a[0];
#pragma unroll
  for (int i = 1; i < N; ++i) sum += a[i];
  return sum;
}

// Rounds to nearest, ties to even. int8 saturates.
template <class T>
__device__ __forceinline__ T round_to(float value) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return max(-128, min(127, __float2int_rn(value)));
  } else {
    return T(value);
  }
}

// Two 16-bit floats in one register, rounded by one instruction.
template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(reinterpret_cast<const half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// N elements as they lie in memory. 16-bit types are held in pairs, a register each.
template <class T, int N>
struct Raw {
  static constexpr bool kPaired = sizeof(T) == 2 && N % 2 == 0;
  std::conditional_t<kPaired, Vector<uint32_t, (N + 1) / 2>, Vector<T, N>> bits;

  __device__ __forceinline__ Floats<N> floats() const {
    return generate<N>([&](int i) {
      if constexpr (kPaired) {
        return i % 2 ? unpack<T>(bits[i / 2]).y : unpack<T>(bits[i / 2]).x;
      } else {
        return float(bits[i]);
      }
    });
  }
};

// Hides how a pointer to global memory was computed, or the compiler does it again for each access.
template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <int N, class T>
__device__ __forceinline__ Raw<T, N> fetch(const T* from) {
  return *reinterpret_cast<const Raw<T, N>*>(from);
}

// Zeros unless `wanted`, without a branch.
template <int N, class T>
__device__ __forceinline__ Raw<T, N> fetch_if(bool wanted, const T* from) {
  Raw<T, N> raw{};
  if (wanted) raw = fetch<N>(from);
  return raw;
}

// Starts to bring the 32 bytes around `data` into L2.
__device__ __forceinline__ void prefetch(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

// For global memory. Plain assignment would let the compiler split a wide store into words.
template <class Value>
__device__ __forceinline__ void store_whole(void* to, const Value& value) {
  if constexpr (sizeof(Value) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < sizeof(Value) / 16; ++i) {
      const uint4 words = reinterpret_cast<const uint4*>(&value)[i];
      asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(static_cast<uint4*>(to) + i),
                   "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
    }
  } else {
    *static_cast<Value*>(to) = value;
  }
}

template <int N, class T>
__device__ __forceinline__ Raw<T, N> round_all(const Floats<N>& values) {
  Raw<T, N> raw;
  if constexpr (Raw<T, N>::kPaired) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) raw.bits[i] = pack<T>(values[2 * i], values[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) raw.bits[i] = round_to<T>(values[i]);
  }
  return raw;
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, const Floats<N>& values) {
  store_whole(to, round_all<N, T>(values));
}

// N elements of a float type that is known at run time. N is 1, 2, 4 or 8.
template <int N>
struct AnyRaw {
  static constexpr int kHalf = (N + 1) / 2;
  Vector<uint32_t, kHalf> low, high;  // 16-bit elements need only `low`
  Dtype dtype;

  __device__ __forceinline__ Floats<N> floats() const {
    if (dtype == Dtype::kFloat32) {
      return generate<N>(
          [&](int i) { return __uint_as_float((i < kHalf ? low : high)[i % kHalf]); });
    }
    return dtype == Dtype::kFloat16 ? halves<half>() : halves<bfloat16>();
  }

  template <class T>
  __device__ __forceinline__ Floats<N> halves() const {
    return generate<N>(
        [&](int i) { return i % 2 ? unpack<T>(low[i / 2]).y : unpack<T>(low[i / 2]).x; });
  }
};

template <int N>
__device__ __forceinline__ AnyRaw<N> fetch(Array array, int64_t index) {
  const auto* from = (array + index).as<Vector<uint32_t, AnyRaw<N>::kHalf>>();
  const bool is_wide = array.dtype == Dtype::kFloat32;
  AnyRaw<N> raw;
  raw.dtype = array.dtype;
  if constexpr (N == 1) {
    raw.low[0] = is_wide ? (*from)[0] : *reinterpret_cast<const uint16_t*>(from);
  } else {
    raw.low = from[0];
    if (is_wide) raw.high = from[1];
  }
  return raw;
}

__device__ __forceinline__ float read(Array array, int64_t index = 0) {
  return fetch<1>(array, index).floats()[0];
}

template <int N>
__device__ __forceinline__ void store(Array array, int64_t index, const Floats<N>& values) {
  if (array.dtype == Dtype::kFloat32) {
    store(array.as<float>() + index, values);
  } else if (array.dtype == Dtype::kFloat16) {
    store(array.as<half>() + index, values);
  } else {
    store(array.as<bfloat16>() + index, values);
  }
}

template <int N>
__device__ __forceinline__ void atomic_add(float* to, const Floats<N>& values) {
#if __CUDA_ARCH__ >= 900
  using Step = std::conditional_t<N % 4 == 0, float4, float>;
#else
  using Step = float;
#endif
#pragma unroll
  for (int i = 0; i < N; i += sizeof(Step) / sizeof(float)) {
    atomicAdd(reinterpret_cast<Step*>(to + i), reinterpret_cast<const Step&>(values[i]));
  }
}

constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// The values of the lane whose number differs from this one's in the bit `step`.
template <int N>
__device__ __forceinline__ Floats<N> exchange(const Floats<N>& values, int step) {
  return generate<N>([&](int i) { return __shfl_xor_sync(kWholeWarp, values[i], step); });
}

// The sums over the lanes that are a multiple of kApart apart, which is a power of two.
template <int kApart, int N>
__device__ __forceinline__ Floats<N> sum_across(Floats<N> values) {
#pragma unroll
  for (int step = kApart; step < kWarpSize; step *= 2) values = values + exchange(values, step);
  return values;
}

// The sum over each aligned run of `lanes` lanes, which is a power of two.
template <class T>
__device__ __forceinline__ T warp_sum(T value, int lanes = kWarpSize) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    if (step < lanes) value += __shfl_xor_sync(kWholeWarp, value, step);
  }
  return value;
}

}  // namespace jaxops
