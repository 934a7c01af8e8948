// Reads the buffers that the LayerNorm and RMSNorm ops have in common.
#pragma once

#include <cmath>

#include "common/layer_norm.h"
#include "ffi/call.h"

namespace jaxops {

inline float read_eps(const Call& call) {
  const float eps = call.attribute<float>("eps");
  require(std::isfinite(eps) && eps >= 0, "eps must be finite and at least 0, but is ", eps);
  return eps;
}

inline LayerNorm read_rms_norm(const Call& call, Batch rows) {
  const int64_t width = call["gamma"].dim(-1);
  return {.rows = rows,
          .width = width,
          .gamma = call.weight("gamma", rows, width),
          .eps = read_eps(call)};
}

inline LayerNorm read_layer_norm(const Call& call, Batch rows) {
  LayerNorm norm = read_rms_norm(call, rows);
  norm.beta = call.weight("beta", rows, norm.width);
  return norm;
}

inline Residual read_residual(const Call& call, const LayerNorm& norm) {
  const int64_t size = norm.rows.size() * norm.width;
  const Array x = call["x"].with_own_dims(1).floats(size);
  return {.x = x,
          .skip = call.optional("skip", size, x.dtype),
          .bias = call.has("bias") ? call.weight("bias", norm.rows, norm.width) : Weight{},
          .sum = call.optional("sum", size, x.dtype),
          .d_sum = call.optional("d_sum", size, x.dtype),
          .d_x = call.optional("d_x", size, x.dtype)};
}

// The norm's rows and weights must all have the 16-bit `dtype`.
inline RoundedRows read_rounded_rows(const Call& call, const LayerNorm& norm, Dtype dtype) {
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  require(norm.rows.groups == 1, "the kernel takes one set of weights, but got ", norm.rows.groups);
  require(norm.width % 8 == 0 && norm.width <= RoundedRows::kWidest,
          "the width must be a multiple of 8, and at most ", RoundedRows::kWidest);
  require(
      dtype != Dtype::kFloat32 && norm.gamma.first.dtype == dtype && norm.beta.first.dtype == dtype,
      "gamma and beta must have the rows' dtype, which must be of 16 bits");
  return {call["rounded"].exactly(norm.rows.size() * norm.width, Dtype::kFloat8),
          call["scales"].exactly(norm.rows.size(), Dtype::kFloat32).as<float>()};
}

inline LayerNormGradients read_gradients(const Call& call, const LayerNorm& norm,
                                         std::string_view d_out) {
  const Buffer& scratch = call["partial_sums"];
  const int weights = summed_weights(norm.beta ? Norm::kLayer : Norm::kRms);
  const int64_t partial_size = norm.rows.groups * scratch.dim(-3) * weights * norm.width;
  return {.d_out = call[d_out].floats(norm.rows.size() * norm.width),
          .d_gamma = call.gradient("d_gamma", norm.rows, norm.width),
          .d_beta = call.gradient("d_beta", norm.rows, norm.width),
          .d_bias = call.gradient("d_bias", norm.rows, norm.width),
          .partial_sums = scratch.exactly(partial_size, Dtype::kFloat32).as<float>(),
          .partial_rows = scratch.dim(-3)};
}

}  // namespace jaxops
