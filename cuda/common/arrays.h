// How handlers describe device memory to kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxops {

// The low two bits hold the logarithm of the size in bytes.
enum class Dtype : int32_t {
  kInt8 = 0,
  kFloat8 = 4,  // e4m3
  kFloat16 = 1,
  kBfloat16 = 5,
  kFloat32 = 2,
  kInt32 = 6,
  kUint32 = 10
};

__host__ __device__ constexpr int64_t bytes_of(int64_t elements, Dtype dtype) {
  return elements << (int(dtype) & 3);
}

// A pointer whose element type is known at run time. It is null for an absent operand.
struct Array {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;

  __host__ __device__ explicit operator bool() const { return data != nullptr; }

  __host__ __device__ Array operator+(int64_t offset) const {
    return {as<char>() + bytes_of(offset, dtype), dtype};
  }

  template <class T>
  __host__ __device__ T* as() const {
    return static_cast<T*>(data);
  }
};

// An array that all rows of a group share. Groups come from `vmap` over weights, or of gradients.
struct Weight {
  Array first;
  int64_t group_bytes = 0;  // zero if every group has the same one, or none

  __host__ __device__ explicit operator bool() const { return bool(first); }
  __host__ __device__ Array of(int64_t group) const {
    return {first.as<char>() + group * group_bytes, first.dtype};
  }
};

// The independent entries of a batch, which lie in groups of equal size.
struct Batch {
  int64_t groups = 1;
  int64_t group_size = 0;

  __host__ __device__ int64_t size() const { return groups * group_size; }
  __host__ __device__ int64_t group_of(int64_t entry) const {
    return groups == 1 ? 0 : entry / group_size;
  }
};

inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }
inline bool is_aligned(Array array) { return is_aligned(array.data); }
inline bool is_aligned(Weight weight) { return is_aligned(weight.first); }

template <class... Arrays>
bool all_aligned(const Arrays&... arrays) {
  return (is_aligned(arrays) && ...);
}

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int size, int64_t step) {
  return (size + Int(step) - 1) / Int(step);
}

}  // namespace jaxops
