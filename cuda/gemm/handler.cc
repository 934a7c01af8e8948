#include "ffi/layer_norm.h"
#include "ffi/staging.h"
#include "gemm/kernels.h"

namespace jaxops::gemm {
namespace {

// The kernel is `parts` times as wide as `out`.
Problem read_problem(const Call& call, int parts = 1) {
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  const Batch rows = call.batch(call["x"].with_own_dims(1));
  const Buffer& out = call["out"];
  const int64_t depth = call["x"].dim(-1), width = out.product(call.batch_dims(), out.rank());
  const Array x = call["x"].floats(rows.size() * depth);
  require(rows.groups == 1, "the kernel takes one set of weights, but got ", rows.groups);
  require(depth % 8 == 0 && width % 8 == 0, "x and out must have widths that are multiples of 8");
  return {.rows = rows.size(),
          .depth = depth,
          .width = parts * width,
          .x = x,
          .kernel = call.weight("kernel", rows, depth * parts * width, x.dtype).first,
          .out = out.exactly(rows.size() * width, x.dtype)};
}

Problem read_gelu(const Call& call) {
  Problem problem = read_problem(call);
  const Dtype dtype = problem.x.dtype;
  problem.bias = call.weight("bias", call.batch(call["x"]), problem.width).first;
  require(problem.bias.dtype == dtype || problem.bias.dtype == Dtype::kFloat32,
          "bias has the wrong dtype");
  problem.preactivation = call.optional("preactivation", problem.rows * problem.width, dtype);
  return problem;
}

void handle_gelu(const Call& call) {
  const Problem problem = read_gelu(call);
  if constexpr (JAXOPS_SM90A) gelu_forward(problem, call.stream());
}

void handle_gelu_backward(const Call& call) {
  Problem problem = read_gelu(call);
  require(bool(problem.preactivation), "the buffer preactivation is missing");
  const int64_t scratch = partial_rows(problem.rows) * problem.width;
  problem.partial_sums = call["partial_sums"].array(scratch, Dtype::kFloat32).as<float>();
  const Weight sums = call.gradient("sums", call.batch(call["x"]), problem.width);
  require(bool(sums), "the buffer sums is missing");
  if constexpr (JAXOPS_SM90A) gelu_backward(problem, sums, call.stream());
}

void handle_gated_gelu(const Call& call) {
  const Problem problem = read_problem(call, /*parts=*/2);
  if constexpr (JAXOPS_SM90A) gated_gelu(problem, call.stream());
}

void handle_rotary(const Call& call) {
  Problem problem = read_problem(call);
  const int64_t head_dim = call["out"].with_own_dims(3).dim(-1);
  require(call["out"].dim(-3) == 3 && (head_dim == 32 || head_dim == 64),
          "out must hold q, k and v, with a head dim of 32 or 64");
  problem.head_dim = head_dim;
  problem.rotation = call["rotation"].exactly(problem.rows * head_dim, Dtype::kFloat32).as<float>();
  if constexpr (JAXOPS_SM90A) rotary(problem, call.stream());
}

Problem read_fp8(const Call& call, bool is_result_rounded) {
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  const Batch rows = call.batch(call["x"].with_own_dims(1));
  const int64_t depth = call["x"].dim(-1), width = call["out"].dim(-1);
  require(rows.groups == 1, "the kernel takes one set of weights, but got ", rows.groups);
  require(depth % 16 == 0 && width % 16 == 0,
          "x and out must have widths that are multiples of 16");
  const Array bias = call.weight("bias", rows, width).first;
  require(bias.dtype != Dtype::kFloat32, "bias has the wrong dtype");
  const Dtype result = is_result_rounded ? Dtype::kFloat8 : bias.dtype;
  return {.rows = rows.size(),
          .depth = depth,
          .width = width,
          .x = call["x"].exactly(rows.size() * depth, Dtype::kFloat8),
          .kernel = call.weight("kernel", rows, width * depth, Dtype::kFloat8).first,
          .out = call["out"].exactly(rows.size() * width, result),
          .bias = bias,
          .x_scales = call.optional("x_scales", rows.size(), Dtype::kFloat32).as<float>(),
          .kernel_scales =
              call.weight("kernel_scales", rows, width, Dtype::kFloat32).first.as<float>()};
}

void handle_fp8(const Call& call) {
  const Problem problem = read_fp8(call, call.attribute<bool>("gelu"));
  if constexpr (JAXOPS_SM90A) fp8_forward(problem, call.stream());
}

Ending read_ending(const Call& call, const Problem& problem) {
  const LayerNorm norm = read_layer_norm(call, call.batch(call["x"]));
  require(norm.width == problem.width, "gamma must be as wide as out");
  const int64_t size = problem.rows * problem.width;
  return {.skip = call["skip"].exactly(size, problem.out.dtype),
          .sum = call.optional("sum", size, problem.out.dtype),
          .norm = norm};
}

void handle_skip_layer_norm(const Call& call) {
  Problem problem = read_problem(call);
  const Ending ending = read_ending(call, problem);
  if (call.has("bias")) problem.bias = call.weight("bias", ending.norm.rows, problem.width).first;
  if constexpr (JAXOPS_SM90A) skip_layer_norm(problem, ending, call.stream());
}

void handle_fp8_skip_layer_norm(const Call& call) {
  const Problem problem = read_fp8(call, /*is_result_rounded=*/false);
  Ending ending = read_ending(call, problem);
  require(!problem.x_scales && !ending.sum, "the kernel has no x_scales and no sum");
  ending.rounded = read_rounded_rows(call, ending.norm, problem.out.dtype);
  if constexpr (JAXOPS_SM90A) skip_layer_norm(problem, ending, call.stream());
}

// The copy engine takes only addresses that are multiples of 16 bytes.
const Registered<aligned<handle_gelu>> kGelu("dense_gelu_forward");
const Registered<aligned<handle_gelu_backward>> kGeluBackward("dense_gelu_backward_forward");
const Registered<aligned<handle_gated_gelu>> kGatedGelu("dense_gated_gelu_forward");
const Registered<aligned<handle_fp8>> kFp8("fp8_dense_forward");
const Registered<aligned<handle_rotary>> kRotary("dense_rotary_forward");
const Registered<aligned<handle_skip_layer_norm>> kNorm("dense_skip_layer_norm_forward");
const Registered<aligned<handle_fp8_skip_layer_norm>> kFp8Norm("fp8_dense_skip_layer_norm_forward");

}  // namespace
}  // namespace jaxops::gemm
