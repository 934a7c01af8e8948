#include "gemm/epilogues/epilogue.cuh"

namespace jaxops::gemm {
namespace {

template <bool kKeepsPreactivation, class T, class BiasType, class Tiles>
struct Gelu : Epilogue<T, BiasType, Tiles> {
  using Base = Epilogue<T, BiasType, Tiles>;
  using Base::Base;
  static constexpr wgmma::Order kKernelOrder = wgmma::kRowMajor;

  __device__ __forceinline__ void finish(const typename Tiles::Sums& sums) {
#pragma unroll
    for (int down = 0; down < Tiles::kDown; ++down) {
      if constexpr (kKeepsPreactivation) {
        this->send(this->args_.preactivation, down, [&](int square) {
          return round_all<8, T>(Base::square_of(sums[down], square));
        });
      }
      this->send(this->args_.out, down, [&](int square) {
        const Floats<8> z = Base::square_of(sums[down], square) + this->bias(square);
        return round_all<8, T>(generate<8>([&](int i) { return gelu<Accuracy::kHalf>(z[i]); }));
      });
    }
  }
};

template <class T, class BiasType, class Tiles>
using ForInference = Gelu<false, T, BiasType, Tiles>;
template <class T, class BiasType, class Tiles>
using ForTraining = Gelu<true, T, BiasType, Tiles>;

template <class... Tilings>
void run_cheapest(const Problem& problem, cudaStream_t stream) {
  const int64_t costs[] = {Tilings::cost(problem, clusters())...};
  constexpr decltype(&gelu_forward) runs[] = {run<ForInference, Tilings>...};
  runs[std::ranges::min_element(costs) - costs](problem, stream);
}

}  // namespace

void gelu_forward(const Problem& problem, cudaStream_t stream) {
  if (problem.preactivation) return run<ForTraining, Tiling<2, 2>>(problem, stream);
  run_cheapest<Tiling<2, 2>, Tiling<1, 3>, Tiling<1, 2>, Tiling<1, 1>>(problem, stream);
}

}  // namespace jaxops::gemm
