// The arguments of the LayerNorm kernels, which compute RMSNorm too.
#pragma once

#include "common/arrays.h"

namespace jaxops {

// RMSNorm is a LayerNorm that leaves a row its mean, and has no beta and no bias.
enum class Norm { kLayer, kRms };

// How many weights' gradients the backward pass adds up: of gamma, beta and bias, or of gamma.
constexpr int summed_weights(Norm norm) { return norm == Norm::kLayer ? 3 : 1; }

struct LayerNorm {
  Batch rows;
  int64_t width;
  Weight gamma, beta;
  float eps;
  float share = 1.f / width;  // of each element in a mean
};

// The terms of a row. All but `bias` are [rows, width] in one dtype. Only `x` is always there.
struct Residual {
  Array x, skip;
  Weight bias;
  Array sum;    // written by the forward pass
  Array d_sum;  // read by the backward pass
  Array d_x;    // written by the backward pass; it is the gradient of `skip` too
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
  // Scratch for each block's share of those: [groups, partial_rows, summed_weights, width].
  float* partial_sums;
  int64_t partial_rows;
};

}  // namespace jaxops
