// RMSNorm(x + skip), where `skip` may be absent.
#pragma once

#include "common/layer_norm.h"

namespace jaxops::rms_norm {

void forward(const Residual& residual, const LayerNorm& norm, Array out, cudaStream_t stream);

void backward(const Residual& residual, const LayerNorm& norm, const LayerNormGradients& gradients,
              cudaStream_t stream);

}  // namespace jaxops::rms_norm
