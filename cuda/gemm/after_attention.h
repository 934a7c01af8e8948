// All that lies between two post-norm layers' attentions, as one kernel. On Hopper alone.
#pragma once

#include "gemm/kernels.h"

namespace jaxops::gemm {

// Arrays are as in `Problem`. Any vector may be float32.
struct AfterAttention {
  static constexpr int kWidth = 384;

  // A sublayer's last projection, from `depth` to kWidth, and the norm of its residual sum.
  struct Output {
    int64_t depth;
    Array kernel, bias, gamma, beta;
  };

  // A projection from kWidth to a multiple of 64.
  struct Widening {
    int64_t width;
    Array kernel, bias;
  };

  int64_t rows;
  Array x, skip;
  Output attention;  // of a depth of at most kWidth
  Widening up;
  Output down;
  Widening next;  // of a width of 0, if there is none
  float eps;
  Array out, next_out;
};

// h = LayerNorm(attention(x) + skip), out = LayerNorm(down(gelu(up(h))) + h), next_out = next(out).
void after_attention(const AfterAttention& problem, cudaStream_t stream);

}  // namespace jaxops::gemm
