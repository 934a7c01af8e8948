// LayerNorm(x + skip + bias).
#pragma once

#include "common/layer_norm.h"

namespace jaxops::skip_layer_norm {

// All but `bias` are [rows, width] in one dtype, and all but `x` and `skip` may be absent.
struct Residual {
  Array x, skip;
  Weight bias;
  Array sum;    // written by the forward pass
  Array d_sum;  // read by the backward pass
  Array d_x;    // written by the backward pass; it is the gradient of `skip` too
};

void forward(const Residual& residual, const LayerNorm& norm, Array out, cudaStream_t stream);

// With no bias, and all arrays aligned.
void forward_and_round(const Residual& residual, const LayerNorm& norm, Array out,
                       RoundedRows rounded, cudaStream_t stream);

void backward(const Residual& residual, const LayerNorm& norm, const LayerNormGradients& gradients,
              cudaStream_t stream);

}  // namespace jaxops::skip_layer_norm
