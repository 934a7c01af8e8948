// What the handlers of both embedding ops share.
#pragma once

#include <string>

#include "embed_layer_norm/kernels.h"
#include "ffi/layer_norm.h"

namespace jaxops::embed_layer_norm {

// The last dim of `ids` is the sequence.
inline LayerNorm read_token_norm(const Call& call, const Buffer& ids) {
  const Batch sequences = call.batch(ids.with_own_dims(1));
  return read_layer_norm(call, {sequences.groups, sequences.group_size * ids.dim(-1)});
}

inline Lookup read_lookup(const Call& call, const LayerNorm& norm, Dtype dtype,
                          const std::string& table, std::string_view ids = "") {
  const int64_t rows = call[table].dim(-2), size = rows * norm.width;
  const Weight d_table = call.gradient("d_" + table, norm.rows, size);
  require(d_table.first.dtype == Dtype::kFloat32, "d_", table, " must be float32");
  return {.table = call.weight(table, norm.rows, size, dtype),
          .rows = rows,
          .ids = call.optional(ids, norm.rows.size(), Dtype::kInt32).as<int32_t>(),
          .d_table = d_table};
}

// The backward kernel adds to the tables' gradients.
inline void zero_gradients(const Embeddings& embeddings, const Batch& batch, cudaStream_t stream) {
  for (const Lookup& lookup : {embeddings.word, embeddings.type, embeddings.position}) {
    if (!lookup.d_table) continue;
    const int64_t bytes = batch.groups * lookup.d_table.group_bytes;
    check(cudaMemsetAsync(lookup.d_table.first.data, 0, bytes, stream));
  }
}

}  // namespace jaxops::embed_layer_norm
