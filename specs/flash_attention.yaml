name: flash_attention
summary: Attention in linear memory, which may be causal, grouped, packed, windowed or biased.

includes:
  attention: [distance_bias, common, no_tables, blocks, dropout, any_card]
split_by: {H: Hk}
inputs:
  q: {shape: [B, Q, H, D], dtype: T, doc: Queries.}
  k: {shape: [B, K, Hk, D], dtype: T, doc: Keys. Each head serves H / Hk neighbouring heads of q.}
  v: {shape: [B, K, Hk, D], dtype: T, doc: Values.}
constraints:
  - that: H == Hk or (Hk > 0 and H % Hk == 0)
    otherwise: k and v must have a number of heads that divides the {H} of q, but got {Hk}.
backward:
  gradients: [q, k, v, distance_bias]

cases:
  - dims: {B: 4, Q: 12, K: 20, H: 4, Hk: 2, D: 32, columns: 9}
    types: {T: float16}
    with: [distance_bias, query_mask, key_mask]
  - dims: {B: 4, Q: 40, K: 40, H: 2, Hk: 2, D: 32}
    types: {T: bfloat16}
    arguments: {window: 5, is_causal: true}
