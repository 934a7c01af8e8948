// A LayerNorm that also writes its rows in e4m3. jaxops/ops/_fp8/rounding.py defines how.
#pragma once

#include "common/fp8.cuh"
#include "common/layer_norm.cuh"

namespace jaxops::layer_norm {

struct AlsoRounded {
  float8* rounded;
  float* scale;

  // The team is one warp.
  template <class Team, class Values>
  __device__ __forceinline__ void write(const Team& team, Array row, Values values) const {
    const auto held = team.hold(values);
    Plainly().write(team, row, held);
    RowScale of_row;
    team.each([&](Column at) {
#pragma unroll
      for (float value : held(at).items) of_row.cover(value);
    });
    // Positive floats are in the order of their bits, with NaN last.
    of_row.largest =
        __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(of_row.largest)));
    const float factor = of_row.inverse();
    team.each([&](Column at) { store(rounded + at.index, held(at) * factor); });
    if (threadIdx.x == 0) *scale = of_row.scale();
  }
};

constexpr int kRoundedInBlock = 4;

template <int kChunks, class Source>
__global__ __launch_bounds__(kRoundedInBlock* kWarpSize) void forward_and_round(Source source,
                                                                                LayerNorm norm,
                                                                                Array out,
                                                                                RoundedRows to) {
  norm.rows.groups = 1;
  out.dtype = norm.gamma.first.dtype = norm.beta.first.dtype = kDtypeOf<typename Source::Element>;
  const int64_t index = int64_t{blockIdx.x} * kRoundedInBlock + threadIdx.y;
  if (index >= norm.rows.size()) return;
  const AlsoRounded writer{to.values.as<float8>() + index * norm.width, to.scales + index};
  normalise(HeldRow<kChunks>{int(norm.width)}, source, norm, index, out, writer);
}

template <class Source>
void launch_and_round(const Source& source, const LayerNorm& norm, Array out, RoundedRows to,
                      cudaStream_t stream) {
  require(is_on_hopper(), "the GPU is not a Hopper");
  const int chunks = ceil_div(norm.width, 8 * kWarpSize);
  launch(chunks <= 2   ? forward_and_round<2, Source>
         : chunks == 3 ? forward_and_round<3, Source>
         : chunks == 4 ? forward_and_round<4, Source>
                       : forward_and_round<RoundedRows::kWidest / 8 / kWarpSize, Source>,
         {ceil_div(norm.rows.size(), kRoundedInBlock), dim3(kWarpSize, kRoundedInBlock)}, stream,
         source, norm, out, to);
}

}  // namespace jaxops::layer_norm
