#include "common/gelu.cuh"
#include "gemm/epilogues/biased.cuh"

namespace jaxops::gemm {
namespace {

template <bool kKeepsPreactivation, class T, class BiasType, class Tiles>
struct Gelu : BiasedEpilogue<T, BiasType, Tiles> {
  using Base = BiasedEpilogue<T, BiasType, Tiles>;
  using Base::Base;

  __device__ __forceinline__ void finish(const typename Tiles::Sums& sums) {
#pragma unroll
    for (int down = 0; down < Tiles::kDown; ++down) {
      if constexpr (kKeepsPreactivation) {
        this->send(this->args_.preactivation, down, [&](int square) {
          return round_all<8, T>(Base::square_of(sums[down], square));
        });
      }
      this->send(this->args_.out, down, [&](int square) {
        const Floats<8> z = Base::square_of(sums[down], square) + this->bias_(square);
        return round_all<8, T>(generate<8>([&](int i) { return gelu<Accuracy::kHalf>(z[i]); }));
      });
    }
  }
};

}  // namespace

void gelu_forward(const Problem& problem, cudaStream_t stream) {
  with_bias_type(problem, [&]<class T, class BiasType>() {
    if (problem.preactivation)
      return launch_gemm<Gelu<true, T, BiasType, Tiling<2, 2>>>(problem, stream);
    launch_cheapest<Gelu<false, T, BiasType, Tiling<2, 2>>, Gelu<false, T, BiasType, Tiling<1, 3>>,
                    Gelu<false, T, BiasType, Tiling<1, 2>>, Gelu<false, T, BiasType, Tiling<1, 1>>>(
        problem, stream);
  });
}

}  // namespace jaxops::gemm
