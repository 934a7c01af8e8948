#include "gemm/epilogues/epilogue.cuh"

namespace jaxops::gemm {
namespace {

// A tile holds whole heads, and a thread both channels of each pair that turns together.
template <class T, int kHeadDim, class Tiles>
struct Rotary : Epilogue<T, Tiles> {
  using Base = Epilogue<T, Tiles>;
  using Base::Base, Base::args_, Base::lane_;

  __device__ __forceinline__ void finish(typename Tiles::Sums& sums) {
#pragma unroll
    for (int down = 0; down < Tiles::kDown; ++down) {
      if (is_rotated(0)) rotate(sums[down], down);
      this->send(args_.out, down,
                 [&](int square) { return round_all<8, T>(Base::square_of(sums[down], square)); });
    }
  }

 private:
  __device__ bool is_rotated(int head) const {
    return this->corner_.x + head * kHeadDim < args_.width / 3 * 2;
  }

  __device__ __forceinline__ void rotate(float* sums, int down) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int64_t token =
          min(int64_t{this->first_row(down) + lane_ / 4 + 8 * row}, args_.problem.rows - 1);
      const float* rotation = args_.problem.rotation + token * kHeadDim + lane_ % 4 * 4;
#pragma unroll
      for (int column = 0; column < kHeadDim / 2; column += 8) {
        const Floats<4> turns = fetch<4>(rotation + 2 * column).floats();
#pragma unroll
        for (int head = 0; head < Tiles::kColumns / kHeadDim; ++head) {
          if (!is_rotated(head)) continue;
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const int at = (head * kHeadDim + column) / 2 + 2 * row + i;
            const float first = sums[at], second = sums[at + kHeadDim / 4];
            const float cosine = turns[2 * i], sine = turns[2 * i + 1];
            sums[at] = first * cosine - second * sine;
            sums[at + kHeadDim / 4] = second * cosine + first * sine;
          }
        }
      }
    }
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
