#include "bias_gelu/kernels.h"
#include "ffi/registry.h"

namespace jaxops::bias_gelu {
namespace {

Problem read_problem(const Call& call) {
  const Batch rows = call.batch(call["x"]);
  const int64_t width = call["x"].with_own_dims(1).dim(-1);
  return {.rows = rows,
          .width = width,
          .x = call["x"].floats(rows.size() * width),
          .bias = call.has("bias") ? call.weight("bias", rows, width) : Weight{}};
}

void handle_forward(const Call& call) {
  const Problem problem = read_problem(call);
  forward(problem, call["out"].exactly(call["x"].size(), problem.x.dtype), call.stream());
}

void handle_backward(const Call& call) {
  const Problem problem = read_problem(call);
  Gradients gradients{.d_out = call["d_out"].exactly(call["x"].size(), problem.x.dtype),
                      .d_x = call.optional("d_x", call["x"].size(), problem.x.dtype),
                      .d_bias = call.gradient("d_bias", problem.rows, problem.width)};
  if (gradients.d_bias) {
    require(bool(problem.bias), "the buffer bias is missing");
    const Buffer& scratch = call["partial_sums"];
    gradients.partial_rows = scratch.dim(-2);
    const int64_t size = problem.rows.groups * gradients.partial_rows * problem.width;
    gradients.partial_sums = scratch.exactly(size, Dtype::kFloat32).as<float>();
  }
  backward(problem, gradients, call.stream());
}

const Registered<handle_forward> kForward("bias_gelu_forward");
const Registered<handle_backward> kBackward("bias_gelu_backward");

}  // namespace
}  // namespace jaxops::bias_gelu
