// The rows `x + skip + bias`, as a source for the kernels of layer_norm.cuh.
#pragma once

#include "common/layer_norm.h"
#include "common/vector.cuh"

namespace jaxops::residual_rows {

template <class T, int N, bool kHasSkip, bool kHasBias>
struct Terms {
  Raw<T, N> x, skip;
  AnyRaw<N> bias;

  __device__ Floats<N> floats() const {
    const Floats<N> sum = kHasSkip ? x.floats() + skip.floats() : x.floats();
    return kHasBias ? sum + bias.floats() : sum;
  }
};

template <class T, bool kHasSkip, bool kHasBias>
struct Row {
  const Residual& arrays;
  Array bias;
  int64_t start;

  __device__ bool is_present() const { return true; }
  __device__ float filler() const { return 0; }

  template <int N>
  __device__ Terms<T, N, kHasSkip, kHasBias> fetch(int64_t column) const {
    return {jaxops::fetch<N>(at(arrays.x, column)),
            kHasSkip ? jaxops::fetch<N>(at(arrays.skip, column)) : Raw<T, N>{},
            kHasBias ? jaxops::fetch<N>(bias, column) : AnyRaw<N>{}};
  }

  template <int N>
  __device__ void keep(int64_t column, const Floats<N>& z) const {
    if (arrays.sum) store(at(arrays.sum, column), z);
  }

  template <int N>
  __device__ Floats<N> send(int64_t column, Floats<N> dz, Floats<N>&) const {
    if (arrays.d_sum) dz = dz + jaxops::fetch<N>(at(arrays.d_sum, column)).floats();
    if (arrays.d_x) store(at(arrays.d_x, column), dz);
    return dz;
  }

  __device__ T* at(Array array, int64_t column) const { return array.as<T>() + start + column; }
};

template <class T, Norm kKind, bool kHasSkip, bool kHasBias>
struct Source {
  using Element = T;
  static constexpr Norm kNorm = kKind;
  static constexpr bool kIsContiguous = true;
  Residual arrays;
  int64_t width;

  bool is_aligned() const {
    return all_aligned(arrays.x, arrays.skip, arrays.bias, arrays.sum, arrays.d_sum, arrays.d_x);
  }

  __device__ void prefetch(int64_t index, int64_t column) const {
    jaxops::prefetch(arrays.x.as<T>() + index * width + column);
    if (kHasSkip) jaxops::prefetch(arrays.skip.as<T>() + index * width + column);
  }

  template <int N>
  __device__ void collect(int64_t, int64_t, const Floats<N>&) const {}

  __device__ Row<T, kHasSkip, kHasBias> row(int64_t index, int64_t group) const {
    return {arrays, arrays.bias.of(group), index * width};
  }
};

}  // namespace jaxops::residual_rows
