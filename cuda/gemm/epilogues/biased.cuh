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
    const BiasType* pairs =
        opaque(this->args_.problem.bias.template as<BiasType>() + this->lane_ % 4 * 2);
#pragma unroll
    for (int i = 0; i < 2 * Base::kSquares; ++i)
      bias_[i] = fetch<2>(pairs + min(corner.x + 8 * i, this->args_.width - 8));
  }

 protected:
  __device__ __forceinline__ Floats<8> bias(int square) const {
    return generate<8>([&](int i) { return bias_[2 * square + i / 4].floats()[i % 2]; });
  }

 private:
  Raw<BiasType, 2> bias_[2 * Base::kSquares];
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
