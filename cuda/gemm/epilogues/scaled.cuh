// Epilogues whose sums lack a scale. `scaled(values, down, square)` completes a square of them.
#pragma once

#include "gemm/epilogues/biased.cuh"

namespace jaxops::gemm {

// In 16 bits, where the norm before the GEMM may have left it each row's divisor.
template <class T, class Tiles, int kParts = 1>
class RowScaled : public Epilogue<T, Tiles, kParts> {
  using Base = Epilogue<T, Tiles, kParts>;

 public:
  using Base::Base;

  __device__ __forceinline__ void begin(int2 corner) {
    Base::begin(corner);
    scales_.fetch_for(*this);
  }

 protected:
  __device__ __forceinline__ Floats<8> scaled(const Floats<8>& values, int down, int) const {
    return values * scales_(down);
  }

 private:
  typename Base::RowScales scales_;
};

// In e4m3, where each column has a scale and a bias.
template <class T, class Tiles, int kParts = 1>
class ColumnScaled : public BiasedEpilogue<T, T, Tiles, kParts> {
  using Base = BiasedEpilogue<T, T, Tiles, kParts>;

 public:
  using Operand = float8;
  static constexpr wgmma::Order kKernelOrder = wgmma::kColumnMajor;
  using Base::Base;

  __device__ __forceinline__ void begin(int2 corner) {
    Base::begin(corner);
    scales_.fetch_from(this->args_.problem.kernel_scales, *this);
  }

 protected:
  __device__ __forceinline__ Floats<8> scaled(const Floats<8>& values, int, int square) const {
    return values * scales_(square) + this->bias_(square);
  }

 private:
  typename Base::template ByColumn<float> scales_;
};

}  // namespace jaxops::gemm
