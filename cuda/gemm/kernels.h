// GEMMs that finish their sums before they write them. On Hopper alone.
#pragma once

#include "common/layer_norm.h"

namespace jaxops::gemm {

// The arrays are row-major and have one 16-bit dtype, but `bias` may be float32. Widths and `depth`
// are multiples of 8, or for `fp8_forward` of 16, and all addresses multiples of 16 bytes.
struct Problem {
  int64_t rows, depth, width;
  Array x;  // [rows, depth]
  Array kernel;
  Array out;  // [rows, width], or half as wide after a gate

  // For the GELU, in either direction:
  Array bias;           // [width]
  Array preactivation;  // [rows, width]
  float* partial_sums;  // scratch for `gelu_backward`, [partial_rows(rows), width]

  // For `rotary`: each row's cosine and sine of each angle, [rows, head_dim / 2, 2].
  const float* rotation;
  int head_dim;

  // For `fp8_forward`: one for each row, or null for ones, and one for each column.
  const float *x_scales, *kernel_scales;
};

// What follows a sublayer's last projection. `sum` and `rounded` are absent unless wanted.
struct Ending {
  Array skip, sum;  // as `out`
  LayerNorm norm;
  RoundedRows rounded;
};

constexpr int64_t partial_rows(int64_t rows) { return 8 * ceil_div(rows, 256); }

// preactivation = x @ kernel, if it is wanted, and out = gelu(preactivation + bias).
void gelu_forward(const Problem& problem, cudaStream_t stream);

// out = (x @ kernel^T) * gelu'(preactivation + bias), and `sums` adds its rows up.
void gelu_backward(const Problem& problem, Weight sums, cudaStream_t stream);

// out = gelu(a) * b, where a and b are the left and right half of x @ kernel.
void gated_gelu(const Problem& problem, cudaStream_t stream);

// out = x @ kernel, with each head in its first two thirds, q and k, rotated by halves.
void rotary(const Problem& problem, cudaStream_t stream);

// out = (x @ kernel^T) * scales + bias in the dtype of `bias`, or else the GELU of that in e4m3.
// x and kernel are e4m3.
void fp8_forward(const Problem& problem, cudaStream_t stream);

// sum = x @ kernel + bias + skip and out = LayerNorm(sum), at a width of 384 or 768. The bias may
// be absent. Operands in e4m3 are as for `fp8_forward`, without `x_scales`, and give `rounded` too.
void skip_layer_norm(const Problem& problem, const Ending& ending, cudaStream_t stream);

}  // namespace jaxops::gemm
