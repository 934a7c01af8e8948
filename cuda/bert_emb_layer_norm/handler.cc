#include "embed_layer_norm/handler.h"

#include "bert_emb_layer_norm/kernels.h"
#include "ffi/registry.h"

namespace jaxops::bert_emb_layer_norm {
namespace {

using namespace embed_layer_norm;

// The ids' dims end in [B, S], since batch dims come first, but they lie in memory as [S, B].
Embeddings read_embeddings(const Call& call, const LayerNorm& norm) {
  const Dtype dtype = call["word_embeddings"].dtype();
  return {.word = read_lookup(call, norm, dtype, "word_embeddings", "token_id"),
          .type = read_lookup(call, norm, dtype, "token_type_embeddings", "segment_id"),
          .position = read_lookup(call, norm, dtype, "position_embeddings"),
          .length = call["token_id"].dim(-1),
          .position_stride = call["token_id"].dim(-2)};
}

void handle_forward(const Call& call) {
  const LayerNorm norm = read_token_norm(call, call["token_id"]);
  const Embeddings embeddings = read_embeddings(call, norm);
  const int64_t tokens = norm.rows.size(), sequences = tokens / embeddings.length;
  const int words = call["mask_idx"].dim(-1);
  require(sequences % embeddings.position_stride == 0, "token_id's batch dims must include B");
  const Masks masks{
      .input_mask = call["input_mask"].array(tokens, Dtype::kInt32).as<int32_t>(),
      .mask_idx = call["mask_idx"].array(sequences * words, Dtype::kInt32).as<int32_t>(),
      .sequences = sequences,
      .length = embeddings.length,
      .batch = embeddings.position_stride,
      .words = words};
  forward(embeddings, norm, call["embedded_input"].floats(tokens * norm.width), call.stream());
  index_masks(masks, call.stream());
}

void handle_backward(const Call& call) {
  const LayerNorm norm = read_token_norm(call, call["token_id"]);
  const LayerNormGradients gradients = read_gradients(call, norm, "d_embedded_input");
  backward(read_embeddings(call, norm), norm, gradients, call.stream());
}

const Registered<handle_forward> kForward("bert_emb_layer_norm_forward");
const Registered<handle_backward> kBackward("bert_emb_layer_norm_backward");

}  // namespace
}  // namespace jaxops::bert_emb_layer_norm
