// SPLADE's weight of each word in each text, from logits that are never written. On Hopper alone.
#pragma once

#include "common/arrays.h"

namespace jaxops::sparse_head {

// `vectors` and `table` have one 16-bit dtype and start at multiples of 16 bytes. `width` is a
// multiple of 8.
struct Problem {
  int64_t rows, length, width, words, texts_in_row;
  Array vectors;            // [rows, length, width]
  Array table;              // [words, width]
  Array bias;               // [words], or null
  const int* text_indices;  // [rows, length]. A token whose text is out of range has none.
  float* out;               // [rows, texts_in_row, words]
};

// out = log1p(relu(the maximum of vectors @ table^T + bias over a text's tokens))
void forward(const Problem& problem, cudaStream_t stream);

}  // namespace jaxops::sparse_head
