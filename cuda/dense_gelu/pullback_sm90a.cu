#include "common/partial_sums.h"
#include "dense_gelu/epilogue.cuh"

namespace jaxops::dense_gelu {
namespace {

// The strips fill with the forward pass's product while the tensor cores work, and each square is
// then replaced by its gradient.
template <class T, class BiasType, class Tiles>
class Pullback : public Epilogue<T, BiasType, Tiles> {
  using Base = Epilogue<T, BiasType, Tiles>;
  using Base::args_, Base::corner_, Base::lane_, Base::warp_;
  static_assert(Tiles::kStrips == Tiles::kDown, "all of a tile's product must fit at once");

 public:
  using Base::Base;
  static constexpr wgmma::Order kKernelOrder = wgmma::kColumnMajor;

  __device__ __forceinline__ void begin(int2 corner) {
    Base::begin(corner);
    if (lane_ == 0) {
      tma::await_stores();
      filled().arrive_expecting(sizeof this->shared_.strips[0]);
#pragma unroll
      for (int down = 0; down < Tiles::kDown; ++down) {
        this->for_each_panel(down, down, [&](void* to, int column, int row) {
          tma::load(to, args_.product, column, row, filled());
        });
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void finish(const typename Tiles::Sums& sums) {
    filled().wait(parity_);
    parity_ ^= 1;
    const int64_t partial_row = corner_.y / Tiles::kRows * 4 + warp_ % 4;
    const int first_column = corner_.x + lane_ / 4 * 8 + lane_ % 4 * 2;
    float* partial_sums = opaque(args_.partial_sums + partial_row * args_.width + first_column);
#pragma unroll
    for (int square = 0; square < Base::kSquares; ++square) {
      Floats<4> of_columns{};
#pragma unroll
      for (int down = 0; down < Tiles::kDown; ++down) {
        const Floats<8> z = read(down, square) + this->bias(square);
        const Floats<8> dz = Base::square_of(sums[down], square) *
                             generate<8>([&](int i) { return gelu_slope<Accuracy::kHalf>(z[i]); });
        this->write(down, square, dz);
        of_columns = of_columns + Floats<4>{dz[0], dz[1], dz[4], dz[5]} +
                     Floats<4>{dz[2], dz[3], dz[6], dz[7]};
      }
      // Even quads go on with the left 8 columns, and odd quads with the right.
      const auto half_of = [&](bool is_right) {
        return generate<2>([&](int i) { return is_right ? of_columns[2 + i] : of_columns[i]; });
      };
      const bool is_odd = lane_ & 4;
      const Floats<2> pair = sum_across<8>(half_of(is_odd) + exchange(half_of(!is_odd), 4));
      if (lane_ < 8 && first_column + 16 * square < args_.width)
        store(partial_sums + 16 * square, pair);
    }
#pragma unroll
    for (int down = 0; down < Tiles::kDown; ++down) this->send(down, down, args_.out);
  }

 private:
  __device__ Barrier& filled() const { return this->shared_.strips_filled[warp_]; }

  __device__ __forceinline__ Floats<8> read(int strip, int square) const {
    const uint16_t* row = this->panel(strip, square / 4) +
                          swizzled_order(lane_ % 16, square % 4 * 16 + lane_ / 16 * 8);
    return Raw<T, 8>{load_fragment(shared_address(row))}.floats();
  }

  int parity_ = 0;
};

using Tiles = Tiling<2, 2, 2>;
static_assert(partial_rows(1) == kCluster * 4 &&
                  partial_rows(kCluster * Tiles::kRows + 1) == 2 * kCluster * 4,
              "each warp of a job leaves one row of sums");

}  // namespace

void pull_back(const Problem& problem, Weight sums, cudaStream_t stream) {
  run<Pullback, Tiles>(problem, stream);
  add_partial_sums(problem.partial_sums, 1, partial_rows(problem.rows), problem.width, {{sums}, 1},
                   stream);
}

}  // namespace jaxops::dense_gelu
