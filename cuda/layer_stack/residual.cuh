// The end of a sublayer: its GEMM's partial sums, the bias, the residual and the norms.
#pragma once

#include "layer_stack/chain.cuh"

namespace jaxops::layer_stack {

constexpr int kMostRowWarps = 8;
static_assert(kMostWidth == 4 * kMostRowWarps * kWarpSize);

// Each warp's part of each sum over a row.
enum Sum { kOutputSquares, kValues, kSquares, kSumCount };
using RowSums = float[kSumCount][kMostRowWarps];

inline int threads_for(const Residual& r) { return ceil_div(r.width / 4, kWarpSize) * kWarpSize; }

// A block has a row, and a thread four of its channels. Spare threads hold zeros.
struct Row {
  const Residual& r;
  RowSums& sums;
  const int column = 4 * threadIdx.x, at = blockIdx.x * r.width + column;
  const bool is_real = column < r.width;
  const float share = 1.f / r.width;
  const Floats<4> gamma = own(r.gamma), beta = own(r.beta);

  __device__ Row(const Residual& r, RowSums& sums) : r(r), sums(sums) {
    if (threadIdx.x < kMostRowWarps) {
      for (auto& parts : sums) parts[threadIdx.x] = 0;
    }
    __syncthreads();
  }

  __device__ Floats<4> own(const float* vector) const {
    return fetch_if<4>(is_real && vector, vector + column).floats();
  }

  __device__ float mean(const Floats<4>& v, Sum sum) const {
    const float part = warp_sum(is_real ? total(v) : 0);
    if (threadIdx.x % kWarpSize == 0) sums[sum][threadIdx.x / kWarpSize] = part;
    __syncthreads();
    const auto* halves = reinterpret_cast<const Floats<4>*>(sums[sum]);
    return total(halves[0] + halves[1]) * share;
  }

  __device__ Floats<4> normalised(const Floats<4>& v, Sum sum) const {
    return v * rsqrtf(mean(v * v, sum) + r.eps);
  }

  template <class T>
  __device__ void store_normed(const Floats<4>& z) const {
    const Floats<4> out = normalised(r.beta ? z - mean(z, kValues) : z, kSquares) * gamma + beta;
    if (!is_real) return;
    store(reinterpret_cast<T*>(r.out) + at, out);
    store(r.stream + at, r.is_post_norm ? out : z);
  }
};

template <class T>
__global__ __launch_bounds__(kMostWidth / 4, 2) void add_and_norm(const Residual r) {
  __shared__ alignas(16) RowSums sums;
  start_next();
  const Row row(r, sums);
  const Floats<4> output_gamma = row.own(r.output_gamma);
  Floats<4> added = row.own(r.bias), z{};
  const float *const stream = r.stream + row.at, *const first_part = r.partial_sums + row.at;
  const unsigned part_size = r.rows * r.width;

  await_previous(stream, first_part, part_size);
  if (row.is_real) {
    z = read_floats<4>(stream);
    Floats<4> parts[kMostSplits] = {};
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i) {
      if (i < r.splits) parts[i] = read_floats<4>(first_part + i * part_size);
    }
    // From the last, so that no sum can hold up a load.
#pragma unroll
    for (int i = kMostSplits - 1; i >= 0; --i) added = added + parts[i];
  }
  if (r.output_gamma) added = row.normalised(added, kOutputSquares) * output_gamma;
  row.store_normed<T>(z + added);
}

template <class T>
void add_residual(Chain& chain, Residual residual, int splits) {
  residual.splits = splits;
  add_link(chain, add_and_norm<T>, residual.rows, threads_for(residual), 0, residual);
}

}  // namespace jaxops::layer_stack
