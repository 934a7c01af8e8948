// The first half of a gated feed-forward. A tile's left panel is of gates, and its right of values.
#include "common/gelu.cuh"
#include "gemm/epilogues/scaled.cuh"

namespace jaxops::gemm {
namespace {

template <Activation kActivation>
__device__ __forceinline__ float activate(float z) {
  if constexpr (kActivation == Activation::kGelu) return gelu<Accuracy::kHalf>(z);
  return kActivation == Activation::kSilu ? silu(z) : tanh_gelu(z);
}

// For one kernel, with no scales.
template <class T, int kDown>
struct Joined : Epilogue<T, Tiling<kDown, 2>, 2> {
  using Epilogue<T, Tiling<kDown, 2>, 2>::Epilogue;

  __device__ static Floats<8> scaled(const Floats<8>& values, int, int) { return values; }
};

// Each half has a tensor map of its own, and so may lie anywhere.
template <class T, int kDown>
struct Apart : RowScaled<T, Banded<kDown, 2>, 2> {
  using Base = RowScaled<T, Banded<kDown, 2>, 2>;
  using Base::Base;

  struct Arguments : Base::Arguments {
    CUtensorMap halves[2];

    Arguments(const Problem& problem, Array up) : Base::Arguments(problem) {
      const int64_t width = this->width, pitch = up ? width : problem.width;
      halves[0] = part_of_kernel(problem.kernel, problem.depth, width, pitch);
      halves[1] = part_of_kernel(up ? up : problem.kernel + width, problem.depth, width, pitch);
    }
  };

  __device__ static const CUtensorMap& kernel(const Arguments& args, int, int across) {
    return args.halves[across];
  }
  __device__ static int kernel_column(const Arguments&, int corner, int) { return corner / 2; }
};

template <Activation kActivation, class Base>
class Gated : public Base {
  using T = typename Base::T;
  using Sums = typename Base::Tiles::Sums;
  using Base::args_, Base::kSquares, Base::lane_;

 public:
  using Base::Base;

  __device__ __forceinline__ void finish(const Sums& sums) {
#pragma unroll
    for (int down = 0; down < Base::Tiles::kDown; ++down) {
      if constexpr (std::is_same_v<typename Base::Operand, float8>) {
        send_rounded(sums, down);
      } else {
        this->send(args_.out, down,
                   [&](int square) { return round_all<8, T>(result(sums, down, square)); });
      }
    }
  }

 private:
  __device__ __forceinline__ Floats<8> result(const Sums& sums, int down, int square) const {
    const auto at = [&](int i) { return this->scaled(Base::square_of(sums[down], i), down, i); };
    const Floats<8> gates = at(square), values = at(kSquares + square);
    return generate<8>([&](int i) { return activate<kActivation>(gates[i]); }) * values;
  }

  // A row of e4m3 is only half a panel wide. It goes through the strip to give a lane 16 bytes.
  __device__ __forceinline__ void send_rounded(const Sums& sums, int down) const {
    constexpr int kPitch = kPanel / 2 + 8;  // in pairs of bytes, across the banks
    uint16_t* upper = this->panel(down) + lane_ / 4 * kPitch;
    __syncwarp();
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Floats<8> y = result(sums, down, square);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        upper[i % 2 * 8 * kPitch + 8 * square + i / 2 * 4 + lane_ % 4] =
            pack_float8(y[2 * i], y[2 * i + 1]);
      }
    }
    __syncwarp();
    const int column = this->corner_.x + lane_ % 4 * 16;
#pragma unroll
    for (int lower = 0; lower < kWarpRows; lower += 8) {
      const int64_t row = this->first_row(down) + lower + lane_ / 4;
      if (row >= args_.problem.rows || column >= args_.width) continue;
      store_whole(args_.problem.out.template as<float8>() + row * args_.width + column,
                  reinterpret_cast<uint4*>(upper + lower * kPitch)[lane_ % 4]);
    }
  }
};

template <class T, int kDown>
using InFp8 = ColumnScaled<T, Banded<kDown, 2>, 2>;

template <Activation kActivation, template <class, int> class Base, class... More>
void launch_gated(const Problem& problem, Dtype dtype, cudaStream_t stream, const More&... more) {
  with_half_type(dtype, [&]<class T>() {
    launch_cheapest<Gated<kActivation, Base<T, 2>>, Gated<kActivation, Base<T, 1>>>(problem, stream,
                                                                                    more...);
  });
}

// Calls `body.operator()<activation>()`.
template <class Body>
void with_activation(Activation activation, Body body) {
  using enum Activation;
  if (activation == kGelu) return body.template operator()<kGelu>();
  activation == kSilu ? body.template operator()<kSilu>() : body.template operator()<kTanhGelu>();
}

}  // namespace

void gated(const Problem& problem, Activation activation, Array up, cudaStream_t stream) {
  if (activation == Activation::kGelu && !up && !problem.x_scales) {
    return launch_gated<Activation::kGelu, Joined>(problem, problem.x.dtype, stream);
  }
  with_activation(activation, [&]<Activation kActivation>() {
    launch_gated<kActivation, Apart>(problem, problem.x.dtype, stream, up);
  });
}

void fp8_gated(const Problem& problem, Activation activation, cudaStream_t stream) {
  with_activation(activation, [&]<Activation kActivation>() {
    launch_gated<kActivation, InFp8>(problem, problem.bias.dtype, stream);
  });
}

}  // namespace jaxops::gemm
