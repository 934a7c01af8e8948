#include "ffi/layer_norm.h"
#include "ffi/staging.h"
#include "gemm/after_attention.h"
#include "gemm/kernels.h"

namespace jaxops::gemm {
namespace {

Array read_like_x(const Call& call, std::string_view weight, int64_t size) {
  return call.weight(weight, call.batch(call["x"]), size, call["x"].dtype()).first;
}

// In float32 or `dtype`.
Array read_vector(const Call& call, std::string_view name, int64_t size, Dtype dtype) {
  const Array vector = call.weight(name, call.batch(call["x"]), size).first;
  require(vector.dtype == dtype || vector.dtype == Dtype::kFloat32, name, " has the wrong dtype");
  return vector;
}

// The kernel is `parts` times as wide as `out`. Both names start with `prefix`.
Problem read_problem(const Call& call, int parts = 1, const std::string& prefix = "") {
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  const Batch rows = call.batch(call["x"].with_own_dims(1));
  const Buffer& out = call[prefix + "out"];
  const int64_t depth = call["x"].dim(-1), width = out.product(call.batch_dims(), out.rank());
  const Array x = call["x"].floats(rows.size() * depth);
  require(rows.groups == 1, "the kernel takes one set of weights, but got ", rows.groups);
  require(depth % 8 == 0 && width % 8 == 0, "x and out must have widths that are multiples of 8");
  return {.rows = rows.size(),
          .depth = depth,
          .width = parts * width,
          .x = x,
          .kernel = read_like_x(call, prefix + "kernel", depth * parts * width),
          .out = out.exactly(rows.size() * width, x.dtype)};
}

Problem read_gelu(const Call& call) {
  Problem problem = read_problem(call);
  const Dtype dtype = problem.x.dtype;
  problem.bias = read_vector(call, "bias", problem.width, dtype);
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

const float* read_x_scales(const Call& call, const Problem& problem) {
  return call.optional("x_scales", problem.rows, Dtype::kFloat32).as<float>();
}

Activation read_activation(const Call& call) {
  const int64_t number = call.attribute<int64_t>("activation");
  require(0 <= number && number <= int(Activation::kSilu), "activation must be 0, 1 or 2");
  return Activation(number);
}

void handle_gated(const Call& call) {
  const bool is_apart = call.has("up");
  Problem problem = read_problem(call, /*parts=*/is_apart ? 1 : 2);
  const Array up = is_apart ? read_like_x(call, "up", problem.depth * problem.width) : Array{};
  if (is_apart) problem.width *= 2;
  problem.x_scales = read_x_scales(call, problem);
  if constexpr (JAXOPS_SM90A) gated(problem, read_activation(call), up, call.stream());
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

// The kernel has `width` rows. `out` is left to the caller.
Problem read_fp8_operands(const Call& call, int64_t width) {
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  const Batch rows = call.batch(call["x"].with_own_dims(1));
  const int64_t depth = call["x"].dim(-1);
  require(rows.groups == 1, "the kernel takes one set of weights, but got ", rows.groups);
  require(depth % 16 == 0 && width % 16 == 0,
          "x and out must have widths that are multiples of 16");
  const Array bias = call.weight("bias", rows, width).first;
  require(bias.dtype != Dtype::kFloat32, "bias has the wrong dtype");
  return {.rows = rows.size(),
          .depth = depth,
          .width = width,
          .x = call["x"].exactly(rows.size() * depth, Dtype::kFloat8),
          .kernel = call.weight("kernel", rows, width * depth, Dtype::kFloat8).first,
          .bias = bias,
          .kernel_scales =
              call.weight("kernel_scales", rows, width, Dtype::kFloat32).first.as<float>()};
}

Problem read_fp8(const Call& call, bool is_result_rounded) {
  Problem problem = read_fp8_operands(call, call["out"].dim(-1));
  const Dtype result = is_result_rounded ? Dtype::kFloat8 : problem.bias.dtype;
  problem.out = call["out"].exactly(problem.rows * problem.width, result);
  problem.x_scales = read_x_scales(call, problem);
  return problem;
}

void handle_fp8(const Call& call) {
  const Problem problem = read_fp8(call, call.attribute<bool>("gelu"));
  if constexpr (JAXOPS_SM90A) fp8_forward(problem, call.stream());
}

void handle_fp8_gated(const Call& call) {
  const int64_t width = call["out"].dim(-1);
  require(width % 16 == 0, "out must have a width that is a multiple of 16");
  Problem problem = read_fp8_operands(call, 2 * width);
  problem.out = call["out"].exactly(problem.rows * width, Dtype::kFloat8);
  if constexpr (JAXOPS_SM90A) fp8_gated(problem, read_activation(call), call.stream());
}

const std::string kHeadPrefixes[] = {"q_", "k_", "v_"};

int64_t width_of_heads(const Call& call, const std::string& prefix) {
  const Buffer& out = call[prefix + "out"].with_own_dims(2);
  require(out.dim(-1) == call["q_out"].dim(-1), "q, k and v must have one head dim");
  return out.dim(-2) * out.dim(-1);
}

int64_t width_of_qkv(const Call& call) {
  return width_of_heads(call, "q_") + width_of_heads(call, "k_") + width_of_heads(call, "v_");
}

// What follows the projections, in 16 bits and in 8. The problem gets its share.
Heads read_heads(const Call& call, Problem& problem, Dtype dtype) {
  const int64_t head_dim = problem.head_dim = call["q_out"].dim(-1);
  problem.rotation = call["rotation"].exactly(problem.rows * head_dim, Dtype::kFloat32).as<float>();
  Heads heads{.eps = read_eps(call)};
  for (int i = 0; const std::string& prefix : kHeadPrefixes) {
    Projection& part = heads.parts[i++];
    part.width = width_of_heads(call, prefix);
    part.out = call[prefix + "out"].exactly(problem.rows * part.width, dtype);
    if (const std::string name = prefix + "gamma"; call.has(name)) {
      part.gamma = read_vector(call, name, head_dim, dtype);
    }
  }
  problem.out = heads.parts[0].out;
  return heads;
}

void handle_heads(const Call& call) {
  Problem problem = read_problem(call, /*parts=*/1, "q_");
  problem.width = width_of_qkv(call);
  problem.x_scales = read_x_scales(call, problem);
  Heads qkv = read_heads(call, problem, problem.x.dtype);
  for (int i = 0; const std::string& prefix : kHeadPrefixes) {
    Projection& part = qkv.parts[i++];
    part.kernel = read_like_x(call, prefix + "kernel", problem.depth * part.width);
    if (call.has(prefix + "bias")) part.bias = read_like_x(call, prefix + "bias", part.width);
  }
  if constexpr (JAXOPS_SM90A) heads(problem, qkv, call.stream());
}

void handle_fp8_heads(const Call& call) {
  Problem problem = read_fp8_operands(call, width_of_qkv(call));
  const Heads qkv = read_heads(call, problem, problem.bias.dtype);
  if constexpr (JAXOPS_SM90A) fp8_heads(problem, qkv, call.stream());
}

void handle_deferred_norm(const Call& call) {
  const Problem problem = read_problem(call);
  const int64_t size = problem.rows * problem.width,
                parts = ceil_div(problem.width, DeferredNorm::kColumnsInPart);
  const DeferredNorm norm{
      .skip = call["skip"].exactly(size, problem.x.dtype),
      .sum = call["sum"].exactly(size, problem.x.dtype),
      .gamma = read_like_x(call, "gamma", problem.width),
      .squares = call["squares"].exactly(problem.rows * parts, Dtype::kFloat32).as<float>()};
  if constexpr (JAXOPS_SM90A) deferred_norm(problem, norm, call.stream());
}

Ending read_ending(const Call& call, const Problem& problem, Norm kind = Norm::kLayer) {
  const auto read = kind == Norm::kLayer ? read_layer_norm : read_rms_norm;
  const LayerNorm norm = read(call, call.batch(call["x"]));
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

void handle_sandwich_norm(const Call& call) {
  const Problem problem = read_problem(call);
  const Ending ending = read_ending(call, problem, Norm::kRms);
  require(bool(ending.sum), "the buffer sum is missing");
  const Array inner_gamma = read_vector(call, "inner_gamma", problem.width, problem.x.dtype);
  if constexpr (JAXOPS_SM90A) sandwich_norm(problem, ending, inner_gamma, call.stream());
}

void handle_fp8_skip_layer_norm(const Call& call) {
  const Problem problem = read_fp8(call, /*is_result_rounded=*/false);
  Ending ending = read_ending(call, problem);
  require(!problem.x_scales && !ending.sum, "the kernel has no x_scales and no sum");
  ending.rounded = read_rounded_rows(call, ending.norm, problem.out.dtype);
  if constexpr (JAXOPS_SM90A) skip_layer_norm(problem, ending, call.stream());
}

void handle_after_attention(const Call& call) {
  constexpr int64_t kWidth = AfterAttention::kWidth;
  const Problem first = read_problem(call);
  const Dtype dtype = first.x.dtype;
  require(first.width == kWidth && first.depth <= kWidth, "out must have a width of ", kWidth,
          ", and x no more");
  const auto read_output = [&](const std::string& prefix, int64_t depth) {
    const auto vector = [&](auto name) { return read_vector(call, prefix + name, kWidth, dtype); };
    return AfterAttention::Output{depth, read_like_x(call, prefix + "kernel", depth * kWidth),
                                  vector("bias"), vector("gamma"), vector("beta")};
  };
  const auto read_widening = [&](const std::string& prefix) {
    const int64_t width = call[prefix + "kernel"].dim(-1);
    require(width > 0 && width % 64 == 0, prefix, "kernel's width must be a multiple of 64");
    return AfterAttention::Widening{width, read_like_x(call, prefix + "kernel", kWidth * width),
                                    read_vector(call, prefix + "bias", width, dtype)};
  };
  AfterAttention problem{.rows = first.rows,
                         .x = first.x,
                         .skip = call["skip"].exactly(first.rows * kWidth, dtype),
                         .attention = read_output("", first.depth),
                         .up = read_widening("up_"),
                         .eps = read_eps(call),
                         .out = first.out};
  problem.down = read_output("down_", problem.up.width);
  if (call.has("next_kernel") || call.has("next_out")) {
    problem.next = read_widening("next_");
    problem.next_out = call["next_out"].exactly(first.rows * problem.next.width, dtype);
  }
  if constexpr (JAXOPS_SM90A) after_attention(problem, call.stream());
}

// The copy engine takes only addresses that are multiples of 16 bytes.
const Registered<aligned<handle_gelu>> kGelu("dense_gelu_forward");
const Registered<aligned<handle_gelu_backward>> kGeluBackward("dense_gelu_backward_forward");
const Registered<aligned<handle_gated>> kGated("dense_gated_forward");
const Registered<aligned<handle_heads>> kHeads("dense_heads_forward");
const Registered<aligned<handle_deferred_norm>> kDeferred("dense_deferred_norm_forward");
const Registered<aligned<handle_sandwich_norm>> kSandwich("dense_sandwich_norm_forward");
const Registered<aligned<handle_after_attention>> kAfterAttention("dense_after_attention_forward");
const Registered<aligned<handle_fp8_gated>> kFp8Gated("fp8_dense_gated_forward");
const Registered<aligned<handle_fp8_heads>> kFp8Heads("fp8_dense_heads_forward");
const Registered<aligned<handle_fp8>> kFp8("fp8_dense_forward");
const Registered<aligned<handle_rotary>> kRotary("dense_rotary_forward");
const Registered<aligned<handle_skip_layer_norm>> kNorm("dense_skip_layer_norm_forward");
const Registered<aligned<handle_fp8_skip_layer_norm>> kFp8Norm("fp8_dense_skip_layer_norm_forward");

}  // namespace
}  // namespace jaxops::gemm
