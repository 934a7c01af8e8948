#include "dense_gelu/kernels.h"
#include "ffi/registry.h"

namespace jaxops::dense_gelu {
namespace {

void handle_forward(const Call& call) {
  const Batch rows = call.batch(call["x"]);
  const int64_t depth = call["x"].dim(-1), width = call["out"].dim(-1);
  const Array x = call["x"].floats(rows.size() * depth);
  const Array bias = call.weight("bias", rows, width).first;
  require(bias.dtype == x.dtype || bias.dtype == Dtype::kFloat32, "bias has the wrong dtype");
  require(rows.groups == 1, "the kernel takes one set of weights, but got ", rows.groups);
  forward({.rows = rows.size(),
           .depth = depth,
           .width = width,
           .x = x,
           .kernel = call.weight("kernel", rows, depth * width, x.dtype).first,
           .bias = bias,
           .out = call["out"].array(rows.size() * width, x.dtype)},
          call.stream());
}

const Registered<handle_forward> kForward("dense_gelu_forward");

}  // namespace
}  // namespace jaxops::dense_gelu
