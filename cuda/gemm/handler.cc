#include "ffi/staging.h"
#include "gemm/kernels.h"

namespace jaxops::gemm {
namespace {

Problem read_problem(const Call& call) {
  const Batch rows = call.batch(call["x"].with_own_dims(1));
  const int64_t depth = call["x"].dim(-1), width = call["out"].dim(-1);
  const Array x = call["x"].floats(rows.size() * depth);
  require(rows.groups == 1, "the kernel takes one set of weights, but got ", rows.groups);
  require(depth % 8 == 0 && width % 8 == 0, "x and out must have widths that are multiples of 8");
  const Array bias = call.weight("bias", rows, width).first;
  require(bias.dtype == x.dtype || bias.dtype == Dtype::kFloat32, "bias has the wrong dtype");
  return {.rows = rows.size(),
          .depth = depth,
          .width = width,
          .x = x,
          .kernel = call.weight("kernel", rows, depth * width, x.dtype).first,
          .bias = bias,
          .preactivation = call.optional("preactivation", rows.size() * width, x.dtype),
          .out = call["out"].exactly(rows.size() * width, x.dtype)};
}

void handle_gelu(const Call& call) {
  const Problem problem = read_problem(call);
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  if constexpr (JAXOPS_SM90A) gelu_forward(problem, call.stream());
}

void handle_gelu_backward(const Call& call) {
  Problem problem = read_problem(call);
  require(bool(problem.preactivation), "the buffer preactivation is missing");
  const int64_t scratch = partial_rows(problem.rows) * problem.width;
  problem.partial_sums = call["partial_sums"].array(scratch, Dtype::kFloat32).as<float>();
  const Weight sums = call.gradient("sums", call.batch(call["x"]), problem.width);
  require(bool(sums), "the buffer sums is missing");
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  if constexpr (JAXOPS_SM90A) gelu_backward(problem, sums, call.stream());
}

// The copy engine takes only addresses that are multiples of 16 bytes.
const Registered<aligned<handle_gelu>> kGelu("dense_gelu_forward");
const Registered<aligned<handle_gelu_backward>> kGeluBackward("dense_gelu_backward_forward");

}  // namespace
}  // namespace jaxops::gemm
