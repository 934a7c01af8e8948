// An epilogue that fetches the bias of its columns while the matmuls run.
#pragma once

#include "gemm/epilogues/epilogue.cuh"

namespace jaxops::gemm {

template <class T, class BiasType, class Tiles, int kParts = 1>
class BiasedEpilogue : public Epilogue<T, Tiles, kParts> {
  using Base = Epilogue<T, Tiles, kParts>;

 public:
  using Base::Base;

  __device__ __forceinline__ void begin(int2 corner) {
    Base::begin(corner);
    bias_.fetch_from(this->args_.problem.bias.template as<BiasType>(), *this);
  }

 protected:
  typename Base::template ByColumn<BiasType> bias_;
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
