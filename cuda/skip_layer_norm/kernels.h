// LayerNorm(x + skip + bias).
#pragma once

#include "common/layer_norm.h"

namespace jaxops::skip_layer_norm {

void forward(const Residual& residual, const LayerNorm& norm, Array out, cudaStream_t stream);

// With no bias, and all arrays aligned.
void forward_and_round(const Residual& residual, const LayerNorm& norm, Array out,
                       RoundedRows rounded, cudaStream_t stream);

void backward(const Residual& residual, const LayerNorm& norm, const LayerNormGradients& gradients,
              cudaStream_t stream);

}  // namespace jaxops::skip_layer_norm
