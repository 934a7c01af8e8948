#include "gemm/epilogues/epilogue.cuh"
#include "gemm/epilogues/rotation.cuh"

namespace jaxops::gemm {
namespace {

// For q, k and v side by side. A tile holds whole heads.
template <class T, int kHeadDim, class Tiles>
struct Rotary : Epilogue<T, Tiles> {
  using Base = Epilogue<T, Tiles>;
  using Base::Base, Base::args_, Base::lane_;

  __device__ __forceinline__ void finish(typename Tiles::Sums& sums) {
#pragma unroll
    for (int down = 0; down < Tiles::kDown; ++down) {
      rotate<kHeadDim>(sums[down], args_.problem, this->first_row(down), lane_,
                       [&](int head) { return is_rotated(head); });
      this->send(args_.out, down,
                 [&](int square) { return round_all<8, T>(Base::square_of(sums[down], square)); });
    }
  }

 private:
  __device__ bool is_rotated(int head) const {
    return this->corner_.x + head * kHeadDim < args_.width / 3 * 2;
  }
};

template <class T, int kHeadDim>
void launch_rotary(const Problem& problem, cudaStream_t stream) {
  launch_cheapest<Rotary<T, kHeadDim, Tiling<2, 2>>, Rotary<T, kHeadDim, Tiling<1, 2>>>(problem,
                                                                                        stream);
}

}  // namespace

void rotary(const Problem& problem, cudaStream_t stream) {
  with_half_type(problem.x.dtype, [&]<class T>() {
    (problem.head_dim == 32 ? launch_rotary<T, 32> : launch_rotary<T, 64>)(problem, stream);
  });
}

}  // namespace jaxops::gemm
