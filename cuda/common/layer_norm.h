// The arguments that every LayerNorm kernel has, whatever its rows are made of.
#pragma once

#include "common/arrays.h"

namespace jaxops {

struct LayerNorm {
  Batch rows;
  int64_t width;
  Weight gamma, beta;
  float eps;
  float share = 1.f / width;  // of each element in a mean
};

// A second result, for a GEMM in FP8: e4m3 rows, each of which is to be multiplied by its scale.
struct RoundedRows {
  static constexpr int kWidest = 2048;
  Array values;
  float* scales;
};

struct LayerNormGradients {
  Array d_out;
  // Sums over each group's rows. Those that are not wanted are absent.
  Weight d_gamma, d_beta, d_bias;
  // Scratch of shape [groups, partial_rows, 3, width], where blocks leave their share of those.
  float* partial_sums;
  int64_t partial_rows;
};

}  // namespace jaxops
