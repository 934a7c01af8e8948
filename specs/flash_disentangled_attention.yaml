name: flash_disentangled_attention
summary: DeBERTa's whole attention in one kernel, with nothing quadratic in memory.

includes:
  attention: [common, tables, blocks, dropout, any_card]
inputs:
  q: {shape: [B, Q, H, D], dtype: T, doc: Queries.}
  k: {shape: [B, K, H, D], dtype: T, doc: Keys.}
  v: {shape: [B, K, H, D], dtype: T, doc: Values.}
attributes:
  scale:
    doc: Multiplies the scores. By default 1 / sqrt(D * (1 + number of tables)).
  repeatable:
    type: flag
    default: false
    doc: Makes the tables' gradients the same in every run, at some cost in time and memory.
backward:
  gradients: [q, k, v, pos_q, pos_k]
  constants:
    starts: {shape: [boundaries], dtype: int32}
  scratch:
    sums_by_distance:
      shape: [H, 2, 22 if repeatable else 1, blocks + 1, 64, tile_width]
      dtype: float32
      when: pos_q or pos_k

cases:
  - dims: {B: 4, Q: 12, K: 20, H: 2, D: 32, slots: 16}
    types: {T: float16}
    with: [pos_q, pos_k, query_mask, key_mask]
  - {dims: {B: 4, Q: 40, K: 40, H: 2, D: 32, slots: 16}, types: {T: bfloat16}, with: [pos_q, pos_k]}
