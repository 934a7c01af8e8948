#include "common/residual.cuh"
#include "common/rounded_layer_norm.cuh"
#include "skip_layer_norm/kernels.h"

namespace jaxops::skip_layer_norm {
namespace {

template <class T, bool kHasBias>
using Source = residual_rows::Source<T, Norm::kLayer, true, kHasBias>;

template <class Body>
void with_source(const Residual& residual, int64_t width, Body body) {
  with_float_type(residual.x.dtype, [&]<class T>() {
    residual.bias ? body(Source<T, true>{residual, width})
                  : body(Source<T, false>{residual, width});
  });
}

// With few rows only latency counts. So a warp takes each, and has all its loads in flight at once.
// A short kernel also waits for each 64 bytes of its arguments, and so these are packed.
struct FewRows {
  static constexpr int kInBlock = 2, kChunk = 8 * kWarpSize;
  void *x, *skip, *bias, *gamma, *beta;
  int rows, width;
  void* out;
  float eps, share;

  static bool suit(const Residual& residual, const LayerNorm& norm, Array out) {
    const Dtype weights = norm.gamma.first.dtype;
    // The branch that writes the sum would hold back the loads of the weights.
    return !residual.sum && norm.rows.groups == 1 && norm.rows.size() < 2048 &&
           norm.width % 8 == 0 && norm.width > kChunk && norm.width <= 4 * kChunk &&
           out.dtype == residual.x.dtype && (weights == out.dtype || weights == Dtype::kFloat32) &&
           norm.beta.first.dtype == weights &&
           (!residual.bias || residual.bias.first.dtype == weights) &&
           all_aligned(norm.gamma, norm.beta, out);
  }
};

template <class T, class WeightType, bool kHasBias, int kChunks>
__global__ __launch_bounds__(FewRows::kInBlock* kWarpSize, 8) void normalise_few(FewRows of) {
  const int index = blockIdx.x * FewRows::kInBlock + threadIdx.y;
  if (index >= of.rows) return;
  const auto weight = [](void* data) { return Weight{{data, kDtypeOf<WeightType>}}; };
  const Source<T, kHasBias> source{{{of.x}, {of.skip}, weight(of.bias)}, of.width};
  const LayerNorm norm{{1, of.rows}, of.width, weight(of.gamma), weight(of.beta), of.eps, of.share};
  layer_norm::normalise(HeldRow<kChunks, true>{of.width}, source, norm, index,
                        {of.out, kDtypeOf<T>});
}

template <class T, bool kHasBias>
void launch_few(const Source<T, kHasBias>& source, const LayerNorm& norm, Array out,
                cudaStream_t stream) {
  const Residual& arrays = source.arrays;
  const FewRows few{.x = arrays.x.data,
                    .skip = arrays.skip.data,
                    .bias = arrays.bias.first.data,
                    .gamma = norm.gamma.first.data,
                    .beta = norm.beta.first.data,
                    .rows = int(norm.rows.size()),
                    .width = int(norm.width),
                    .out = out.data,
                    .eps = norm.eps,
                    .share = norm.share};
  const auto kernel = [&]<int kChunks>() {
    return norm.gamma.first.dtype == Dtype::kFloat32 ? normalise_few<T, float, kHasBias, kChunks>
                                                     : normalise_few<T, T, kHasBias, kChunks>;
  };
  const int chunks = ceil_div(few.width, FewRows::kChunk);
  launch(chunks == 2   ? kernel.template operator()<2>()
         : chunks == 3 ? kernel.template operator()<3>()
                       : kernel.template operator()<4>(),
         {ceil_div(few.rows, FewRows::kInBlock), dim3(kWarpSize, FewRows::kInBlock)}, stream, few);
}

}  // namespace

void forward(const Residual& residual, const LayerNorm& norm, Array out, cudaStream_t stream) {
  with_source(residual, norm.width, [&]<class Source>(const Source& source) {
    if constexpr (sizeof(typename Source::Element) == 2) {
      if (source.is_aligned() && FewRows::suit(residual, norm, out)) {
        return launch_few(source, norm, out, stream);
      }
    }
    layer_norm::launch_forward(source, norm, out, stream);
  });
}

void forward_and_round(const Residual& residual, const LayerNorm& norm, Array out,
                       RoundedRows rounded, cudaStream_t stream) {
  with_half_type(out.dtype, [&]<class T>() {
    layer_norm::launch_and_round(Source<T, false>{residual, norm.width}, norm, out, rounded,
                                 stream);
  });
}

void backward(const Residual& residual, const LayerNorm& norm, const LayerNormGradients& gradients,
              cudaStream_t stream) {
  with_source(residual, norm.width,
              [&](auto source) { layer_norm::launch_backward(source, norm, gradients, stream); });
}

}  // namespace jaxops::skip_layer_norm
