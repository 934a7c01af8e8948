// A GEMM with the GELU after it, or with the GELU's derivative. On Hopper alone.
#pragma once

#include "common/arrays.h"

namespace jaxops::gemm {

// The arrays are row-major and have one 16-bit dtype, but `bias` may be float32. `depth` and
// `width` are multiples of 8, and all addresses multiples of 16 bytes.
struct Problem {
  int64_t rows, depth, width;
  Array x;  // [rows, depth]
  Array kernel;
  Array bias;                // [width]
  Array preactivation, out;  // [rows, width]
  float* partial_sums;       // scratch for `gelu_backward`, [partial_rows(rows), width]
};

constexpr int64_t partial_rows(int64_t rows) { return 8 * ceil_div(rows, 256); }

// preactivation = x @ kernel, if it is wanted, and out = gelu(preactivation + bias).
void gelu_forward(const Problem& problem, cudaStream_t stream);

// out = (x @ kernel^T) * gelu'(preactivation + bias), and `sums` adds its rows up.
void gelu_backward(const Problem& problem, Weight sums, cudaStream_t stream);

}  // namespace jaxops::gemm
