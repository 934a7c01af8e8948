// GEMMs of e4m3 operands, whose sums take a scale for each row and one for each column.
#include "common/gelu.cuh"
#include "gemm/epilogues/scaled.cuh"

namespace jaxops::gemm {
namespace {

template <class T, class Tiles>
class Scaled : public ColumnScaled<T, Tiles> {
  using Base = ColumnScaled<T, Tiles>;

 public:
  using Base::Base;

  __device__ __forceinline__ void begin(int2 corner) {
    Base::begin(corner);
    of_rows_.fetch_for(*this);
  }

  __device__ __forceinline__ void finish(const typename Tiles::Sums& sums) {
#pragma unroll
    for (int down = 0; down < Tiles::kDown; ++down) {
      this->send(this->args_.out, down,
                 [&](int square) { return round_all<8, T>(result(sums, down, square)); });
    }
  }

 protected:
  __device__ __forceinline__ Floats<8> result(const typename Tiles::Sums& sums, int down,
                                              int square) const {
    return Base::scaled(Base::square_of(sums[down], square) * of_rows_(down), down, square);
  }

 private:
  typename Base::RowScales of_rows_;
};

// The result is in e4m3 too, so a strip of two panels' columns fits in one.
template <class T, int kDown>
struct ScaledGelu : Scaled<T, Tiling<kDown, 2>> {
  using Base = Scaled<T, Tiling<kDown, 2>>;
  using Base::Base;

  __device__ __forceinline__ void finish(const typename Base::Tiles::Sums& sums) {
    const int lane = this->lane_;
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      uint16_t* strip = this->panel(down);
      tma::await_warp_stores<kDown - 1>();
#pragma unroll
      for (int square = 0; square < Base::kSquares; ++square) {
        const Floats<8> z = this->result(sums, down, square);
        uint16_t* corner = strip + swizzled_order(lane / 4, 8 * square) + lane % 4;
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
          corner[quarter % 2 * 8 * kPanel + quarter / 2 * 4] = pack_float8(
              gelu<Accuracy::kHalf>(z[2 * quarter]), gelu<Accuracy::kHalf>(z[2 * quarter + 1]));
        }
      }
      tma::publish_warp();
      if (lane > 0) continue;
      tma::store(this->args_.out, this->corner_.x / 2, this->first_row(down), strip);
      tma::commit_stores();
    }
  }
};

}  // namespace

void fp8_forward(const Problem& problem, cudaStream_t stream) {
  with_half_type(problem.bias.dtype, [&]<class T>() {
    if (problem.out.dtype == Dtype::kFloat8)
      return launch_cheapest<ScaledGelu<T, 2>, ScaledGelu<T, 1>>(problem, stream);
    launch_cheapest<Scaled<T, Tiling<2, 2>>, Scaled<T, Tiling<1, 2>>, Scaled<T, Tiling<1, 1>>>(
        problem, stream);
  });
}

}  // namespace jaxops::gemm
