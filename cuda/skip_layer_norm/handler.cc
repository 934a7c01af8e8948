#include "ffi/layer_norm.h"
#include "ffi/staging.h"
#include "skip_layer_norm/kernels.h"

namespace jaxops::skip_layer_norm {
namespace {

Residual read_terms(const Call& call, const LayerNorm& norm) {
  require(call.has("skip"), "the buffer skip is missing");
  return read_residual(call, norm);
}

void handle_forward(const Call& call) {
  const LayerNorm norm = read_layer_norm(call, call.batch(call["x"]));
  const Array out = call["out"].floats(norm.rows.size() * norm.width);
  forward(read_terms(call, norm), norm, out, call.stream());
}

void handle_fp8(const Call& call) {
  const LayerNorm norm = read_layer_norm(call, call.batch(call["x"]));
  const Residual residual = read_terms(call, norm);
  const Dtype dtype = residual.x.dtype;
  const Array out = call["out"].exactly(norm.rows.size() * norm.width, dtype);
  forward_and_round(residual, norm, out, read_rounded_rows(call, norm, dtype), call.stream());
}

void handle_backward(const Call& call) {
  const LayerNorm norm = read_layer_norm(call, call.batch(call["x"]));
  backward(read_terms(call, norm), norm, read_gradients(call, norm, "d_out"), call.stream());
}

const Registered<handle_forward> kForward("skip_layer_norm_forward");
const Registered<aligned<handle_fp8>> kFp8("fp8_skip_layer_norm_forward");
const Registered<handle_backward> kBackward("skip_layer_norm_backward");

}  // namespace
}  // namespace jaxops::skip_layer_norm
