// What the epilogues share: the bias, and a warp's strip on its way to and from memory.
//
// Each warp moves its own rows, and so waits for no other. Its arithmetic still slows the other
// warpgroup's matmuls, by about a cycle an instruction.
#pragma once

#include "common/gelu.cuh"
#include "gemm/mainloop.cuh"

namespace jaxops::gemm {

template <class T_, class BiasType, class Tiles_>
class Epilogue {
 public:
  using T = T_;
  using Tiles = Tiles_;

  struct Arguments {
    CUtensorMap out, preactivation;
    const BiasType* bias;
    float* partial_sums;
    int width;

    explicit Arguments(const Problem& problem)
        : bias(problem.bias.as<BiasType>()),
          partial_sums(problem.partial_sums),
          width(problem.width) {
      const auto strips_of = [&](Array array) {
        return tma::tensor_map(array.data, {problem.width, problem.rows}, {kPanel, kWarpRows});
      };
      out = strips_of(problem.out);
      if (problem.preactivation) preactivation = strips_of(problem.preactivation);
    }
  };

  __device__ Epilogue(const Arguments& args, typename Tiles::Shared& shared, int warp, int lane)
      : args_(args), shared_(shared), warp_(warp), lane_(lane) {}

  // Comes before a tile's matmuls, and `finish(sums)` after them.
  __device__ __forceinline__ void begin(int2 corner) {
    corner_ = corner;
    const BiasType* pairs = opaque(args_.bias + lane_ % 4 * 2);
#pragma unroll
    for (int i = 0; i < 2 * kSquares; ++i)
      bias_[i] = fetch<2>(pairs + min(corner.x + 8 * i, args_.width - 8));
  }

 protected:
  // Of 16 x 16, along a strip. A thread has 8 elements of each, in the order of a `Fragment`.
  static constexpr int kSquares = Tiles::kColumns / 16;

  __device__ __forceinline__ static Floats<8> square_of(const float* sums, int square) {
    return generate<8>([&](int i) { return sums[8 * square + i]; });
  }

  __device__ __forceinline__ Floats<8> bias(int square) const {
    return generate<8>([&](int i) { return bias_[2 * square + i / 4].floats()[i % 2]; });
  }

  __device__ uint16_t* panel(int across) const { return shared_.strips[warp_][across][0]; }

  // Calls `copy(panel, column, row)`, as if the strip were the warp's rows of panel `down`.
  template <class Copy>
  __device__ __forceinline__ void for_each_panel(int down, Copy copy) const {
#pragma unroll
    for (int across = 0; across < Tiles::kAcross; ++across) {
      copy(panel(across), corner_.x + across * kPanel,
           corner_.y + down * kPanel + warp_ % 4 * kWarpRows);
    }
  }

  // Starts to store those rows, whose squares are `square(0)`, `square(1)`...
  template <class Square>
  __device__ __forceinline__ void send(const CUtensorMap& to, int down, Square square) {
    tma::await_warp_stores();
#pragma unroll
    for (int i = 0; i < kSquares; ++i) store_fragment(panel(i / 4), i % 4, square(i).bits, lane_);
    tma::publish_warp();
    if (lane_ > 0) return;
    for_each_panel(down,
                   [&](void* from, int column, int row) { tma::store(to, column, row, from); });
    tma::commit_stores();
  }

  const Arguments& args_;
  typename Tiles::Shared& shared_;
  const int warp_, lane_;
  int2 corner_;

 private:
  Raw<BiasType, 2> bias_[2 * kSquares];
};

// Launches the GEMM with `Kind<T, BiasType, Tiles>` as its epilogue.
template <template <class, class, class> class Kind, class Tiles>
void run(const Problem& problem, cudaStream_t stream) {
  with_half_type(problem.x.dtype, [&]<class T>() {
    problem.bias.dtype == Dtype::kFloat32 ? launch_gemm<Kind<T, float, Tiles>>(problem, stream)
                                          : launch_gemm<Kind<T, T, Tiles>>(problem, stream);
  });
}

}  // namespace jaxops::gemm
