// The end of a sublayer: its GEMM's partial sums, the bias, the residual and the norms.
#pragma once

#include "layer_stack/chain.cuh"

namespace jaxops::layer_stack {

constexpr int kMostRowWarps = 16;
static_assert(kMostWidth == 4 * kMostRowWarps * kWarpSize);

// Each call in a kernel needs its own `slots`, which start as zeros.
__device__ __forceinline__ float block_sum(float value, float (&slots)[kMostRowWarps]) {
  value = warp_sum(value);
  if (threadIdx.x % kWarpSize == 0) slots[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const auto* quarters = reinterpret_cast<const Floats<4>*>(slots);
  return total((quarters[0] + quarters[1]) + (quarters[2] + quarters[3]));
}

// A block has a row, and a thread four of its channels. Spare threads hold zeros.
template <class T>
__global__ __launch_bounds__(kMostWidth / 4, 2) void add_and_norm(const Residual r) {
  __shared__ alignas(16) float slots[3][kMostRowWarps];
  start_next();
  if (threadIdx.x < kMostRowWarps) {
    for (auto& own : slots) own[threadIdx.x] = 0;
  }
  __syncthreads();
  const int column = 4 * threadIdx.x, at = blockIdx.x * r.width + column;
  const bool is_real = column < r.width;
  const auto vector = [&](const float* from) {
    return fetch_if<4>(is_real && from, from + column).floats();
  };
  const Floats<4> output_gamma = vector(r.output_gamma), gamma = vector(r.gamma);
  const Floats<4> beta = vector(r.beta);
  Floats<4> added = vector(r.bias), z{};
  const float share = 1.f / r.width;
  const auto normalised = [&](const Floats<4>& v, float (&slots)[kMostRowWarps]) {
    return v * rsqrtf(block_sum(is_real ? total(v * v) : 0, slots) * share + r.eps);
  };

  float* const stream = r.stream + at;
  const float* const first_part = r.partial_sums + at;
  const unsigned part_size = r.rows * r.width;

  await_previous(stream, first_part, part_size);
  if (is_real && r.x) {
    z = read_floats<4>(reinterpret_cast<const T*>(r.x) + at);
  } else if (is_real) {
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
  if (r.output_gamma) added = normalised(added, slots[0]) * output_gamma;
  z = z + added;

  Floats<4> out = z;
  if (r.beta) out = z - block_sum(is_real ? total(z) : 0, slots[1]) * share;
  if (r.gamma) out = normalised(out, slots[2]) * gamma + beta;
  if (!is_real) return;
  store(reinterpret_cast<T*>(r.out) + at, out);
  store(stream, r.is_post_norm ? out : z);
}

template <class T>
void add_residual(Chain& chain, Residual residual, int splits) {
  residual.splits = splits;
  const int threads = ceil_div(residual.width / 4, kWarpSize) * kWarpSize;
  chain.launch(add_and_norm<T>, residual.rows, threads, 0, residual);
}

}  // namespace jaxops::layer_stack
