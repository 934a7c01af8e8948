#include "common/gelu.cuh"
#include "gemm/epilogues/epilogue.cuh"

namespace jaxops::gemm {
namespace {

// A tile's left panel is of the values, and its right one of their gates.
template <class T, class Tiles>
struct GatedGelu : Epilogue<T, Tiles, 2> {
  using Base = Epilogue<T, Tiles, 2>;
  using Base::Base;

  __device__ __forceinline__ void finish(const typename Tiles::Sums& sums) {
#pragma unroll
    for (int down = 0; down < Tiles::kDown; ++down) {
      this->send(this->args_.out, down, [&](int square) {
        const Floats<8> values = Base::square_of(sums[down], square),
                        gates = Base::square_of(sums[down], Base::kSquares + square);
        return round_all<8, T>(
            generate<8>([&](int i) { return gelu<Accuracy::kHalf>(values[i]); }) * gates);
      });
    }
  }
};

}  // namespace

void gated_gelu(const Problem& problem, cudaStream_t stream) {
  with_half_type(problem.x.dtype, [&]<class T>() {
    launch_cheapest<GatedGelu<T, Tiling<2, 2>>, GatedGelu<T, Tiling<1, 2>>>(problem, stream);
  });
}

}  // namespace jaxops::gemm
