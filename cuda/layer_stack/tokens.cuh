// The start of the stack: where each token lies in its text, and its embedding.
#pragma once

#include "layer_stack/residual.cuh"

namespace jaxops::layer_stack {

// The first link, which need not wait. A block has a row. Its operands may lie in the host's
// memory, so it reads each once, and all at once.
__global__ __launch_bounds__(kMostTokens) void place_tokens(const Tokens t) {
  __shared__ int32_t ends[kMostTokens], key_counts[kMostTokens];
  start_next();
  const int column = threadIdx.x, at = blockIdx.x * t.length + column;
  const int text_at = blockIdx.x * t.texts + column;
  const bool has_text = column < t.texts;
  const int32_t id = t.ids[at], type = t.type_ids ? t.type_ids[at] : 0;
  const int32_t end = has_text ? t.ends[text_at] : 0;
  const int32_t keys = has_text && t.key_counts ? t.key_counts[text_at] : t.length;
  ends[column] = end, key_counts[column] = keys;
  __syncthreads();

  int text = 0;
  for (int step = kMostTokens / 2; step; step /= 2) {
    if (text + step < t.texts && ends[text + step - 1] <= column) text += step;
  }
  const bool is_real = column < ends[text];
  const int position = is_real ? column - max(text ? ends[text - 1] : 0, 0) : 0;
  t.placed.ids[at] = id;
  t.placed.type_ids[at] = type;
  t.placed.positions[at] = position;
  t.placed.segments[at] = is_real ? text + 1 : 0;
  t.placed.key_segments[at] = is_real && position < key_counts[text] ? text + 1 : 0;
}

// A block has a token, as in `add_and_norm`. Padding is zeros, and a row that a table lacks is NaN.
template <class T>
__global__ __launch_bounds__(kMostWidth / 4, 2) void embed(const Tokens t, const Residual r) {
  __shared__ alignas(16) RowSums sums;
  const Row row(r, sums);
  const auto look_up = [&](const Table& table, int64_t index) {
    if (!table.data || !row.is_real) return Floats<4>{};
    if (index < 0 || index >= table.rows) return Floats<4>{NAN, NAN, NAN, NAN};
    return fetch<4>(reinterpret_cast<const T*>(table.data) + index * r.width + row.column).floats();
  };

  await_previous(t.placed.ids);
  start_next();
  const auto own = [](const int32_t* from) { return read_integer(from + blockIdx.x); };
  const int id = own(t.placed.ids), type = own(t.placed.type_ids);
  const int position = own(t.placed.positions), segment = own(t.placed.segments);
  const Floats<4> z = look_up(t.words, id) * t.word_scale + look_up(t.types, type) +
                      look_up(t.positions, int64_t{t.first_position} + position);
  row.store_normed<T>(segment ? z : Floats<4>{});
}

template <class T>
void add_tokens(Chain& chain, const Tokens& tokens, const Residual& residual) {
  add_link(chain, place_tokens, residual.rows / tokens.length, tokens.length, 0, tokens);
  add_link(chain, embed<T>, residual.rows, threads_for(residual), 0, tokens, residual);
}

}  // namespace jaxops::layer_stack
