// Rotary positions, for a tile of whole heads. A thread has both channels of a pair that turns.
#pragma once

#include "common/vector.cuh"
#include "gemm/kernels.h"

namespace jaxops::gemm {

// Turns a warp's rows of each head that `is_rotated`. Those heads must come before the others.
template <int kHeadDim, int kCount, class IsRotated>
__device__ __forceinline__ void rotate(float (&sums)[kCount], const Problem& problem, int first_row,
                                       int lane, IsRotated is_rotated) {
  if (!is_rotated(0)) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int64_t token = min(int64_t{first_row + lane / 4 + 8 * row}, problem.rows - 1);
    const float* rotation = problem.rotation + token * kHeadDim + lane % 4 * 4;
#pragma unroll
    for (int column = 0; column < kHeadDim / 2; column += 8) {
      const Floats<4> turns = fetch<4>(rotation + 2 * column).floats();
#pragma unroll
      for (int head = 0; head < 2 * kCount / kHeadDim; ++head) {
        if (!is_rotated(head)) continue;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int at = (head * kHeadDim + column) / 2 + 2 * row + i;
          const float first = sums[at], second = sums[at + kHeadDim / 4];
          const float cosine = turns[2 * i], sine = turns[2 * i + 1];
          sums[at] = first * cosine - second * sine;
          sums[at + kHeadDim / 4] = second * cosine + first * sine;
        }
      }
    }
  }
}

}  // namespace jaxops::gemm
