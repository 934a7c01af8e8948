#include "ffi/layer_norm.h"
#include "ffi/staging.h"
#include "fp8_pre_norm/kernels.h"

namespace jaxops::fp8_pre_norm {
namespace {

void handle_forward(const Call& call) {
  require(JAXOPS_SM90A, "this build has no kernels for Hopper");
  const int64_t rows = call.batch(call["x"].with_own_dims(1)).size(), width = call["x"].dim(-1);
  require(width % 8 == 0 && width <= kWidest, "the width must be a multiple of 8, and at most ",
          kWidest);
  const Array x = call["x"].floats(rows * width);
  const Problem problem{.rows = rows,
                        .width = int(width),
                        .x = x,
                        .skip = call.optional("skip", rows * width, x.dtype),
                        .sum = call.optional("sum", rows * width, x.dtype),
                        .out = call["out"].exactly(rows * width, Dtype::kFloat8),
                        .eps = read_eps(call)};
  if constexpr (JAXOPS_SM90A) forward(problem, call.stream());
}

const Registered<aligned<handle_forward>> kForward("fp8_pre_norm_forward");

}  // namespace
}  // namespace jaxops::fp8_pre_norm
