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

  // For `rotary` and `heads`: each row's cosine and sine of each angle, [rows, head_dim / 2, 2].
  const float* rotation;
  int head_dim;

  // One for each row, or null for ones, and in FP8 one for each column.
  const float *x_scales, *kernel_scales;
};

// What follows a sublayer's last projection. `sum` and `rounded` are absent unless wanted.
struct Ending {
  Array skip, sum;  // as `out`
  LayerNorm norm;
  RoundedRows rounded;
};

// In the order of specs/dense_gated.yaml.
enum class Activation { kGelu, kTanhGelu, kSilu };

// The projection to q, k or v. In FP8 it has only the last three, and is a part of the problem's.
struct Projection {
  Array kernel, bias;  // [depth, width] and, if there is one, [width]
  Array gamma;         // of each head's RMSNorm, if there is one: [head_dim], and maybe float32
  Array out;
  int64_t width;
};

struct Heads {
  Projection parts[3];
  float eps;
};

// The first half of an RMSNorm of the residual stream. The next GEMM's `x_scales` do the rest.
struct DeferredNorm {
  static constexpr int kColumnsInPart = 128;
  Array skip, sum;  // as `out`
  Array gamma;      // [width]
  float* squares;   // the sums of those of `sum`, [rows, ceil_div(width, kColumnsInPart)]
};

constexpr int64_t partial_rows(int64_t rows) { return 8 * ceil_div(rows, 256); }

// preactivation = x @ kernel, if it is wanted, and out = gelu(preactivation + bias).
void gelu_forward(const Problem& problem, cudaStream_t stream);

// out = (x @ kernel^T) * gelu'(preactivation + bias), and `sums` adds its rows up.
void gelu_backward(const Problem& problem, Weight sums, cudaStream_t stream);

// out = activation(a) * b, where a and b are the left and right half of x @ kernel * x_scales.
// With `up`, that is the right half of the kernel, and `kernel` only the left.
void gated(const Problem& problem, Activation activation, Array up, cudaStream_t stream);

// The same of (x @ kernel^T) * kernel_scales + bias. x, kernel and out are e4m3.
void fp8_gated(const Problem& problem, Activation activation, cudaStream_t stream);

// out = x @ kernel, with each head in its first two thirds, q and k, rotated by halves.
void rotary(const Problem& problem, cudaStream_t stream);

// Each part's out = x @ kernel * x_scales + bias, where each head of q and k is then normalised and
// rotated. The problem's `kernel` and `out` are q's, and its `width` is that of all three.
void heads(const Problem& problem, const Heads& heads, cudaStream_t stream);

// The same of (x @ kernel^T) * kernel_scales + bias, with one kernel for all three, in e4m3 like x.
void fp8_heads(const Problem& problem, const Heads& heads, cudaStream_t stream);

// sum = x @ kernel + skip and out = sum * gamma, in bfloat16.
void deferred_norm(const Problem& problem, const DeferredNorm& norm, cudaStream_t stream);

// out = (x @ kernel^T) * scales + bias in the dtype of `bias`, or else the GELU of that in e4m3.
// x and kernel are e4m3.
void fp8_forward(const Problem& problem, cudaStream_t stream);

// sum = x @ kernel + bias + skip and out = LayerNorm(sum), at a width of 384 or 768, or in 16 bits
// of 1024. The bias may be absent. Operands in e4m3 are as for `fp8_forward`, without `x_scales`,
// and give `rounded` too.
void skip_layer_norm(const Problem& problem, const Ending& ending, cudaStream_t stream);

// sum = RMSNorm(x @ kernel) * inner_gamma + skip and out = RMSNorm(sum), at a width of 768.
void sandwich_norm(const Problem& problem, const Ending& ending, Array inner_gamma,
                   cudaStream_t stream);

}  // namespace jaxops::gemm
