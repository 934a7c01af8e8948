#include "ffi/layer_norm.h"
#include "ffi/registry.h"
#include "rms_norm/kernels.h"

namespace jaxops::rms_norm {
namespace {

void handle_forward(const Call& call) {
  const LayerNorm norm = read_rms_norm(call, call.batch(call["x"]));
  const Array out = call["out"].floats(norm.rows.size() * norm.width);
  forward(read_residual(call, norm), norm, out, call.stream());
}

void handle_backward(const Call& call) {
  const LayerNorm norm = read_rms_norm(call, call.batch(call["x"]));
  backward(read_residual(call, norm), norm, read_gradients(call, norm, "d_out"), call.stream());
}

const Registered<handle_forward> kForward("rms_norm_forward");
const Registered<handle_backward> kBackward("rms_norm_backward");

}  // namespace
}  // namespace jaxops::rms_norm
