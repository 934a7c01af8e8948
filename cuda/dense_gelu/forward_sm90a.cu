#include "dense_gelu/epilogue.cuh"

namespace jaxops::dense_gelu {
namespace {

// With a second strip, it keeps the product too.
template <class T, class BiasType, class Tiles>
struct Activation : Epilogue<T, BiasType, Tiles> {
  using Base = Epilogue<T, BiasType, Tiles>;
  using Base::Base;
  static constexpr wgmma::Order kKernelOrder = wgmma::kRowMajor;

  __device__ __forceinline__ void finish(const typename Tiles::Sums& sums) {
#pragma unroll
    for (int down = 0; down < Tiles::kDown; ++down) {
      if constexpr (Tiles::kStrips == 2) {
        send_strip(1, down, this->args_.product,
                   [&](int square) { return Base::square_of(sums[down], square); });
      }
      send_strip(0, down, this->args_.out, [&](int square) {
        const Floats<8> z = Base::square_of(sums[down], square) + this->bias(square);
        return generate<8>([&](int i) { return gelu<Accuracy::kHalf>(z[i]); });
      });
    }
  }

  template <class Values>
  __device__ __forceinline__ void send_strip(int strip, int down, const CUtensorMap& to,
                                             Values values) {
    tma::await_stores<Tiles::kStrips - 1>();  // the strips take turns
    __syncwarp();
#pragma unroll
    for (int square = 0; square < Base::kSquares; ++square)
      this->write(strip, square, values(square));
    this->send(strip, down, to);
  }
};

template <class... Tilings>
void run_cheapest(const Problem& problem, cudaStream_t stream) {
  const int64_t costs[] = {Tilings::cost(problem, clusters())...};
  constexpr decltype(&forward) runs[] = {run<Activation, Tilings>...};
  runs[std::ranges::min_element(costs) - costs](problem, stream);
}

}  // namespace

void forward(const Problem& problem, cudaStream_t stream) {
  if (problem.product) return run<Activation, Tiling<2, 2, 2>>(problem, stream);
  run_cheapest<Tiling<2, 2>, Tiling<1, 3>, Tiling<1, 2>, Tiling<1, 1>>(problem, stream);
}

}  // namespace jaxops::dense_gelu
