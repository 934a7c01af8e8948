// gelu(x @ kernel + bias), on Hopper alone.
#pragma once

#include "common/arrays.h"

namespace jaxops::dense_gelu {

// The arrays are row-major and have one 16-bit dtype, but `bias` may be float32. `depth` and
// `width` are multiples of 8, and all addresses multiples of 16 bytes.
struct Problem {
  int64_t rows, depth, width;
  Array x;       // [rows, depth]
  Array kernel;  // [depth, width]
  Array bias;    // [width]
  Array out;     // [rows, width]
};

void forward(const Problem& problem, cudaStream_t stream);

}  // namespace jaxops::dense_gelu
