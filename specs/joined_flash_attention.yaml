name: joined_flash_attention
summary: "`flash_attention` of q, k and v as one GEMM leaves them, with one gradient for all three."

includes:
  attention: [joined, distance_bias, common, no_tables, dropout, any_card]
outputs:
  out: {dtype: T}
backward:
  gradients: [qkv, distance_bias]

cases:
  - dims: {B: 4, Q: 20, K: 20, H: 2, D: 32, columns: 9}
    types: {T: float16}
    arguments: {window: 7}
    with: [distance_bias, query_mask, key_mask]
