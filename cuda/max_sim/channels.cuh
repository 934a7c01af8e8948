// Reads tokens' vectors of any width.
#pragma once

#include "common/vector.cuh"
#include "max_sim/kernels.h"

namespace jaxops::max_sim {

// `kAreAligned` says that every vector begins at a multiple of 16 bytes.
template <class T_, bool kAreAligned>
struct Channels {
  using T = T_;

  // N of a vector's channels from `first` on, and zeros past its `width`.
  template <int N>
  __device__ __forceinline__ static Raw<T, N> read(const T* vector, int first, int width) {
    if constexpr (kAreAligned) {
      return fetch_if<N>(first < width, vector + first);
    } else {
      Vector<T, N> items;
#pragma unroll
      for (int i = 0; i < N; ++i) items[i] = first + i < width ? vector[first + i] : T{};
      return __builtin_bit_cast(Raw<T, N>, items);
    }
  }
};

// Calls `body.operator()<Channels>()` with the type that suits the problem.
template <class Body>
void with_channels(const Problem& problem, Body body) {
  with_float_type(problem.documents.dtype, [&]<class T>() {
    if (problem.width * sizeof(T) % 16) return body.template operator()<Channels<T, false>>();
    body.template operator()<Channels<T, true>>();
  });
}

}  // namespace jaxops::max_sim
