// Weights' gradients are summed in two steps, so that they need no atomics and repeat bit for bit.
#pragma once

#include "common/arrays.h"

namespace jaxops {

// Up to three vectors a group. Those that are not wanted are absent.
struct SumResults {
  Weight vectors[3];
  int count;
};

// Adds `partial_sums`, of shape [groups, rows, results.count, width], up over its rows.
void add_partial_sums(const float* partial_sums, int64_t groups, int rows, int64_t width,
                      const SumResults& results, cudaStream_t stream);

}  // namespace jaxops
