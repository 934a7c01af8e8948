#include "common/layer_norm.cuh"
#include "common/residual.cuh"
#include "rms_norm/kernels.h"

namespace jaxops::rms_norm {
namespace {

template <class T, bool kHasSkip>
using Source = residual_rows::Source<T, Norm::kRms, kHasSkip, false>;

template <class Body>
void with_source(const Residual& residual, int64_t width, Body body) {
  with_float_type(residual.x.dtype, [&]<class T>() {
    residual.skip ? body(Source<T, true>{residual, width})
                  : body(Source<T, false>{residual, width});
  });
}

}  // namespace

void forward(const Residual& residual, const LayerNorm& norm, Array out, cudaStream_t stream) {
  with_source(residual, norm.width,
              [&](auto source) { layer_norm::launch_forward(source, norm, out, stream); });
}

void backward(const Residual& residual, const LayerNorm& norm, const LayerNormGradients& gradients,
              cudaStream_t stream) {
  with_source(residual, norm.width,
              [&](auto source) { layer_norm::launch_backward(source, norm, gradients, stream); });
}

}  // namespace jaxops::rms_norm
