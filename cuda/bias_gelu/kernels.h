// gelu(x + bias), in the erf form.
#pragma once

#include "common/arrays.h"

namespace jaxops::bias_gelu {

struct Problem {
  Batch rows;
  int64_t width;
  Array x;
  Weight bias;  // may be absent
};

struct Gradients {
  Array d_out;
  // Each may be absent.
  Array d_x;
  Weight d_bias;
  // With `d_bias`, scratch of shape [groups, partial_rows, width].
  float* partial_sums;
  int64_t partial_rows;
};

void forward(const Problem& problem, Array out, cudaStream_t stream);

void backward(const Problem& problem, const Gradients& gradients, cudaStream_t stream);

}  // namespace jaxops::bias_gelu
