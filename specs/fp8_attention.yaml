name: fp8_attention
summary: Self-attention of joined q, k and v with any bias, whose result is rounded to e4m3.

batch: [B, H]
types:
  T: [float16, bfloat16, float32]
inputs:
  qkv: {shape: [B, Q, 3, H, D], dtype: T}
  distance_bias: {shape: [H, columns], dtype: float32, optional: true}
  pos_q: {shape: [slots, H, D], dtype: T, optional: true}
  pos_k: {shape: [slots, H, D], dtype: T, optional: true}
  query_mask: {shape: [B, Q], dtype: [int32, bool], optional: true}
  key_mask: {shape: [B, Q], dtype: [int32, bool], optional: true}
  key_tiles: {shape: [B, "ceil_div(Q, 64)", 2], dtype: int32, optional: true}
outputs:
  out: {shape: [B, Q, H, D], dtype: float8_e4m3fn}
  lse: {shape: [B, Q, H], dtype: float32}
attributes:
  scale: {type: float, range: {above: 0}, default: null, doc: As in flash_disentangled_attention.}
  max_position: {type: int, range: {min: 1, max: 1048576}, default: null, doc: Likewise.}
  log_buckets: {type: flag, default: true, doc: Likewise.}
derived:
  span: slots // 2 if pos_q or pos_k else 0
  P: max_position or 2*span
  tiles: 2*ceil_div(Q, 64)
  blocks: min(2*ceil_div(distances // 2, 64) + 9, tiles + 4)
constraints:
  - that: not distance_bias or (not span and columns % 2 == 1 and columns <= 8388609)
    otherwise: distance_bias must have 2R + 1 columns, and come without tables.
  - that: not (pos_q or pos_k) or (slots % 4 == 0 and span >= 1 and span <= 1048576)
    otherwise: pos_q and pos_k must have 2*span rows, for an even span, but got {slots} rows.
  - that: not log_buckets or not span or P - 1 > span // 2
    otherwise: max_position must be above span // 2 + 1, but got {P} with span {span}.
kernel_limits:
  - that: T in (float16, bfloat16)
    about: dtypes
    otherwise: the kernel takes bfloat16 and float16, and this is {T}.
  - that: D in (32, 64, 128)
    otherwise: the kernel takes a head dim of 32, 64 or 128, and this is {D}.

forward:
  constants:
    slot_table: {shape: [distances], dtype: int32}
  scratch:
    expanded_tables: {shape: [H, 2, blocks, 64, "max(D, 64)"], dtype: T, when: span}
    tile_summaries: {shape: [B, tiles, 4], dtype: int32}
    token_statistics: {shape: [B, H, tiles, 5, 64], dtype: float32}
    work_counters: {shape: [2], dtype: int32}

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2, float8_e4m3fn: 7.0e-2}
cases:
  - dims: {B: 4, Q: 20, H: 2, D: 32, slots: 16}
    types: {T: bfloat16}
    with: [pos_q, pos_k, query_mask, key_mask]
