// LayerNorm(word + type + position), for tokens in either order.
#pragma once

#include "common/layer_norm.h"

namespace jaxops::embed_layer_norm {

struct Lookup {
  Weight table;  // [rows, width]; absent if this term is
  int64_t rows = 0;
  const int32_t* ids = nullptr;  // one a token; absent for the default
  Weight d_table;                // float32 and zeroed, if wanted
};

struct Embeddings {
  Lookup word, type, position;
  const int32_t* mask = nullptr;
  // By default, token t has the position t / position_stride % length.
  int64_t length, position_stride;
};

void forward(const Embeddings& embeddings, const LayerNorm& norm, Array out, cudaStream_t stream);

// With all arrays aligned.
void forward_and_round(const Embeddings& embeddings, const LayerNorm& norm, Array out,
                       RoundedRows rounded, cudaStream_t stream);

void backward(const Embeddings& embeddings, const LayerNorm& norm,
              const LayerNormGradients& gradients, cudaStream_t stream);

}  // namespace jaxops::embed_layer_norm
