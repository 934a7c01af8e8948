// An epilogue that fetches the bias of its columns while the matmuls run.
#pragma once

#include "gemm/epilogues/epilogue.cuh"

namespace jaxops::gemm {

template <class T, class BiasType, class Tiles>
class BiasedEpilogue : public Epilogue<T, Tiles> {
  using Base = Epilogue<T, Tiles>;

 public:
  using Base::Base;

  __device__ __forceinline__ void begin(int2 corner) {
    Base::begin(corner);
    bias_.fetch_from(this->args_.problem.bias.template as<BiasType>(), *this);
  }

 protected:
  // A value for each of the tile's columns, as many of them as the thread needs.
  template <class Value>
  struct ByColumn {
    Raw<Value, 2> pairs[2 * Base::kSquares];

    __device__ __forceinline__ void fetch_from(const Value* vector, const BiasedEpilogue& tile) {
      const Value* own = opaque(vector + tile.lane_ % 4 * 2);
#pragma unroll
      for (int i = 0; i < 2 * Base::kSquares; ++i)
        pairs[i] = fetch<2>(own + min(tile.corner_.x + 8 * i, tile.args_.width - 8));
    }

    __device__ __forceinline__ Floats<8> operator()(int square) const {
      return generate<8>([&](int i) { return pairs[2 * square + i / 4].floats()[i % 2]; });
    }
  };

  ByColumn<BiasType> bias_;
};

// Calls `body.operator()<T, BiasType>()`.
template <class Body>
void with_bias_type(const Problem& problem, Body body) {
  with_half_type(problem.x.dtype, [&]<class T>() {
    problem.bias.dtype == Dtype::kFloat32 ? body.template operator()<T, float>()
                                          : body.template operator()<T, T>();
  });
}

}  // namespace jaxops::gemm
