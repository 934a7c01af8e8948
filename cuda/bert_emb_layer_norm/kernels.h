// The two forms of `mask_idx`. The embeddings themselves are embed_layer_norm's kernels.
#pragma once

#include "common/arrays.h"

namespace jaxops::bert_emb_layer_norm {

struct Masks {
  const int32_t* input_mask;  // [sequences / batch, length, batch]
  int32_t* mask_idx;          // [sequences, words]
  int64_t sequences, length, batch;
  // 1 for each sequence's length. Otherwise its packed mask, followed by zeros.
  int words;
};

void index_masks(const Masks& masks, cudaStream_t stream);

}  // namespace jaxops::bert_emb_layer_norm
