// Merges the attention of several parts, each over its own keys.
#pragma once

#include <vector>

#include "common/arrays.h"

namespace jaxops::attention_update {

constexpr int kMaxParts = 128;

// One array a part. Its rows come in runs of `Problem::run`, which start `run_stride` rows apart:
// under `vmap`, stacked parts take turns.
struct Parts {
  std::vector<Array> arrays;
  int64_t run_stride = 0;
};

struct Problem {
  int64_t rows, run;
  int width;
  Parts lse, go;
};

// `lse_m` may be null.
void forward(const Problem& problem, Array output, float* lse_m, cudaStream_t stream);

// Gradients are laid out as their parts are. They, and `d_lse_m`, may be absent.
void backward(const Problem& problem, Array d_output, const float* d_lse_m,
              const std::vector<Array>& d_lse, const std::vector<Array>& d_go, cudaStream_t stream);

}  // namespace jaxops::attention_update
