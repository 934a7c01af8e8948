#include "embed_layer_norm/handler.h"

#include "bert_emb_layer_norm/kernels.h"
#include "ffi/registry.h"

namespace jaxops::bert_emb_layer_norm {
namespace {

using namespace embed_layer_norm;

// The ids' dims end in [B, S], since batch dims come first, but they lie in memory as [S, B].
Embeddings read_embeddings(const Call& call, const LayerNorm& norm) {
  for (const char* name : {"segment_id", "input_mask"}) {
    call[name].exactly(norm.rows.size(), Dtype::kInt32);
  }
  const Dtype dtype = Dtype::kFloat32;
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
  const int64_t length = embeddings.length, words = call["mask_idx"].dim(-1);
  const bool can_pack = length == 64 || length == 96 || length == 128 || length == 384;
  require(words == 1 || (can_pack && words == (length == 384 ? 6144 : 512)),
          "mask_idx cannot have ", words, " words for the length ", length);
  require(sequences % embeddings.position_stride == 0, "token_id's batch dims must include B");
  const Masks masks{
      .input_mask = call["input_mask"].exactly(tokens, Dtype::kInt32).as<int32_t>(),
      .mask_idx = call["mask_idx"].exactly(sequences * words, Dtype::kInt32).as<int32_t>(),
      .sequences = sequences,
      .length = length,
      .batch = embeddings.position_stride,
      .words = int(words)};
  forward(embeddings, norm, call["embedded_input"].floats(tokens * norm.width), call.stream());
  index_masks(masks, call.stream());
}

void handle_backward(const Call& call) {
  const LayerNorm norm = read_token_norm(call, call["token_id"]);
  const LayerNormGradients gradients = read_gradients(call, norm, "d_embedded_input");
  const Embeddings embeddings = read_embeddings(call, norm);
  zero_gradients(embeddings, norm.rows, call.stream());
  backward(embeddings, norm, gradients, call.stream());
}

const Registered<handle_forward> kForward("bert_emb_layer_norm_forward");
const Registered<handle_backward> kBackward("bert_emb_layer_norm_backward");

}  // namespace
}  // namespace jaxops::bert_emb_layer_norm
