#include "common/gelu.cuh"
#include "common/partial_sums.h"
#include "gemm/epilogues/biased.cuh"
#include "gemm/epilogues/reading.cuh"

namespace jaxops::gemm {
namespace {

template <class T, class BiasType, class Tiles>
class GeluBackward : public Reading<BiasedEpilogue<T, BiasType, Tiles>> {
  using Base = Reading<BiasedEpilogue<T, BiasType, Tiles>>;
  using Base::args_, Base::corner_, Base::kSquares, Base::lane_, Base::warp_;
  using typename Base::Strip;
  using ColumnSums = Floats<4>[kSquares];

 public:
  using Base::Base;
  static constexpr wgmma::Order kKernelOrder = wgmma::kColumnMajor;

  __device__ __forceinline__ void begin(int2 corner) {
    Base::begin(corner);
    this->start_reading(args_.preactivation);
  }

  __device__ __forceinline__ void finish(const typename Tiles::Sums& sums) {
    ColumnSums of_columns = {};
    Strip upper = this->receive(0);
    this->request(args_.preactivation, 1);
    multiply_by_slope(upper, sums[0], of_columns);
    Strip lower = this->receive(1);
    this->send(args_.out, 0, [&](int square) { return upper[square]; });
    multiply_by_slope(lower, sums[1], of_columns);
    write_sums(of_columns);
    this->send(args_.out, 1, [&](int square) { return lower[square]; });
  }

 private:
  // Replaces the preactivation by its gradient.
  __device__ __forceinline__ void multiply_by_slope(Strip& strip, const float* sums,
                                                    ColumnSums& of_columns) const {
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Floats<8> z = strip[square].floats() + this->bias_(square);
      const Floats<8> dz = Base::square_of(sums, square) *
                           generate<8>([&](int i) { return gelu_slope<Accuracy::kHalf>(z[i]); });
      strip[square] = round_all<8, T>(dz);
      of_columns[square] = of_columns[square] + Floats<4>{dz[0], dz[1], dz[4], dz[5]} +
                           Floats<4>{dz[2], dz[3], dz[6], dz[7]};
    }
  }

  // Even quads add up each square's left 8 columns, and odd quads its right 8.
  __device__ __forceinline__ void write_sums(const ColumnSums& of_columns) const {
    const int64_t row = corner_.y / Tiles::kRows * 4 + warp_ % 4;
    const int first_column = corner_.x + 2 * lane_;
    float* to = opaque(args_.problem.partial_sums + row * args_.width + first_column);
    const bool is_odd = lane_ & 4;
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const auto half_of = [&](bool is_right) {
        return generate<2>(
            [&](int i) { return is_right ? of_columns[square][2 + i] : of_columns[square][i]; });
      };
      const Floats<2> pair = sum_across<8>(half_of(is_odd) + exchange(half_of(!is_odd), 4));
      if (lane_ < 8 && first_column + 16 * square < args_.width) store(to + 16 * square, pair);
    }
  }
};

using Tiles = Tiling<2, 2>;
static_assert(partial_rows(1) == kCluster * 4 &&
                  partial_rows(kCluster * Tiles::kRows + 1) == 2 * kCluster * 4,
              "each warp of a job leaves one row of sums");

}  // namespace

void gelu_backward(const Problem& problem, Weight sums, cudaStream_t stream) {
  with_bias_type(problem, [&]<class T, class BiasType>() {
    launch_gemm<GeluBackward<T, BiasType, Tiles>>(problem, stream);
  });
  add_partial_sums(problem.partial_sums, 1, partial_rows(problem.rows), problem.width, {{sums}, 1},
                   stream);
}

}  // namespace jaxops::gemm
