// The residual sum of a pre-norm block, and its rows normalised for a GEMM in FP8.
#pragma once

#include "common/arrays.h"

namespace jaxops::fp8_pre_norm {

constexpr int kWidest = 8192;

// The arrays are [rows, width] and aligned, and the width is a multiple of 8. `out` is e4m3 and the
// others have one 16-bit dtype. Without `skip` there is no `sum`.
struct Problem {
  int64_t rows;
  int width;
  Array x, skip, sum, out;
  float eps;
};

// Each row of `out` has a length of 448 at most, so that none of its elements is out of range.
void forward(const Problem& problem, cudaStream_t stream);

}  // namespace jaxops::fp8_pre_norm
