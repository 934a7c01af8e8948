name: joined_disentangled_attention
summary: "`flash_disentangled_attention` of q, k and v as one GEMM leaves them."

includes:
  attention: [joined, common, tables, dropout, any_card]
outputs:
  out: {dtype: T}
attributes:
  scale:
    doc: Multiplies the scores. By default 1 / sqrt(D * (1 + number of tables)).
backward:
  gradients: [qkv, pos_q, pos_k]
  constants:
    starts: {shape: [boundaries], dtype: int32}
  scratch:
    sums_by_distance:
      shape: [H, 2, 1, blocks + 1, 64, tile_width]
      dtype: float32
      when: pos_q or pos_k

cases:
  - dims: {B: 4, Q: 20, K: 20, H: 2, D: 32, slots: 16}
    types: {T: float16}
    with: [pos_q, pos_k, query_mask, key_mask]
