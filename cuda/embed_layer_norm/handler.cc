#include "embed_layer_norm/handler.h"

#include "ffi/staging.h"

namespace jaxops::embed_layer_norm {
namespace {

Embeddings read_embeddings(const Call& call, const LayerNorm& norm) {
  const Dtype dtype = call["word_table"].dtype();
  const auto read_optional = [&](const std::string& table, std::string_view ids) {
    const bool is_used = call.has(table) || call.has(ids) || call.has("d_" + table);
    return is_used ? read_lookup(call, norm, dtype, table, ids) : Lookup{};
  };
  return {.word = read_lookup(call, norm, dtype, "word_table", "token_ids"),
          .type = read_optional("type_table", "type_ids"),
          .position = read_optional("position_table", "position_ids"),
          .mask = call.optional("mask", norm.rows.size(), Dtype::kInt32).as<int32_t>(),
          .length = call["token_ids"].dim(-1),
          .position_stride = 1};
}

void handle_forward(const Call& call) {
  const LayerNorm norm = read_token_norm(call, call["token_ids"]);
  const Array out = call["out"].floats(norm.rows.size() * norm.width);
  forward(read_embeddings(call, norm), norm, out, call.stream());
}

void handle_fp8(const Call& call) {
  const LayerNorm norm = read_token_norm(call, call["token_ids"]);
  const Embeddings embeddings = read_embeddings(call, norm);
  const Dtype dtype = embeddings.word.table.first.dtype;
  const Array out = call["out"].exactly(norm.rows.size() * norm.width, dtype);
  forward_and_round(embeddings, norm, out, read_rounded_rows(call, norm, dtype), call.stream());
}

void handle_backward(const Call& call) {
  const LayerNorm norm = read_token_norm(call, call["token_ids"]);
  const Embeddings embeddings = read_embeddings(call, norm);
  const LayerNormGradients gradients = read_gradients(call, norm, "d_out");
  zero_gradients(embeddings, norm.rows, call.stream());
  backward(embeddings, norm, gradients, call.stream());
}

const Registered<handle_forward> kForward("embed_layer_norm_forward");
const Registered<aligned<handle_fp8>> kFp8("fp8_embed_layer_norm_forward");
const Registered<handle_backward> kBackward("embed_layer_norm_backward");

}  // namespace
}  // namespace jaxops::embed_layer_norm
