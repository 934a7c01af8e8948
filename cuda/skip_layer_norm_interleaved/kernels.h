// INT8 skip+LayerNorm over planes of 32 channels.
#pragma once

#include "common/arrays.h"

namespace jaxops::skip_layer_norm_interleaved {

constexpr int kPlane = 32;
// Up to here a token's sum of squares fits an int32.
constexpr int kMaxPlanes = 2048;

struct Arguments {
  Batch batch;
  int planes;
  int64_t tokens;
  // [batch, planes, tokens, 32]. `preln` is absent for HFace, as is `q_skip_scale`.
  const int8_t *x, *skip;
  int8_t *output, *preln;
  Weight gamma, beta;
  Weight dq_scale_in, dq_scale_skip, q_scale, q_skip_scale;
  float eps;
};

void forward(const Arguments& arguments, cudaStream_t stream);

}  // namespace jaxops::skip_layer_norm_interleaved
