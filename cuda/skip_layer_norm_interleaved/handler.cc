#include "ffi/layer_norm.h"
#include "ffi/registry.h"
#include "skip_layer_norm_interleaved/kernels.h"

namespace jaxops::skip_layer_norm_interleaved {
namespace {

void handle_forward(const Call& call) {
  // Tokens are the last batch dim, so x has the dims [..., tokens, planes, 32].
  const Buffer& x = call["x"].with_own_dims(2);
  const Batch batch = call.batch(x, /*skipped=*/1);
  const int64_t tokens = x.dim(-3), planes = x.dim(-2), width = planes * kPlane;
  const int64_t size = batch.size() * tokens * width;
  const auto bytes = [&](const char* name) {
    return call[name].exactly(size, Dtype::kInt8).as<int8_t>();
  };
  const auto scale = [&](const char* name) { return call.weight(name, batch, 1, Dtype::kFloat32); };
  const bool is_mtron = call.has("preln") || call.has("q_skip_scale");
  forward({.batch = batch,
           .planes = int(planes),
           .tokens = tokens,
           .x = bytes("x"),
           .skip = bytes("skip"),
           .output = bytes("output"),
           .preln = is_mtron ? bytes("preln") : nullptr,
           .gamma = call.weight("gamma", batch, width),
           .beta = call.weight("beta", batch, width),
           .dq_scale_in = scale("dq_scale_in"),
           .dq_scale_skip = scale("dq_scale_skip"),
           .q_scale = scale("q_scale"),
           .q_skip_scale = is_mtron ? scale("q_skip_scale") : Weight{},
           .eps = read_eps(call)},
          call.stream());
}

const Registered<handle_forward> kForward("skip_layer_norm_interleaved_forward");

}  // namespace
}  // namespace jaxops::skip_layer_norm_interleaved
