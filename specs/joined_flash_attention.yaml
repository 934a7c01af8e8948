name: joined_flash_attention
summary: "`flash_attention` of q, k and v as one GEMM leaves them, with one gradient for all three."

batch: [B, H]
types:
  T: [float16, bfloat16, float32, float64]
inputs:
  qkv: {shape: [B, Q, 3, H, D], dtype: T}
  distance_bias: {shape: [H, distances], dtype: [float32, float64], optional: true}
  query_mask: {shape: [B, Q], dtype: [int32, bool], optional: true}
  key_mask: {shape: [B, Q], dtype: [int32, bool], optional: true}
  key_tiles: {shape: [B, "ceil_div(Q, 64)", 2], dtype: int32, optional: true}
  seeds: {shape: [B, H, 4], dtype: uint32, optional: true}
outputs:
  out: {shape: [B, Q, H, D], dtype: T}
  lse: {shape: [B, Q, H], dtype: float64 if T == float64 else float32}
attributes:
  window: {type: int, range: {min: 0, max: 2147483647}, default: null, doc: As in flash_attention.}
  dropout_rate: {type: float, range: {min: 0, below: 1}, default: 0.0, doc: Likewise.}
  use_wgmma: {type: flag, default: true, doc: Likewise.}
derived:
  tiles: 2*ceil_div(Q, 64)
constraints:
  - that: not distance_bias or (distances % 2 == 1 and distances <= 8388609)
    otherwise: >-
      distance_bias must have 2R + 1 columns, for an R from 0 to 4194304, but got {distances}.
  - that: seeds or not dropout_rate
    otherwise: dropout_rate {dropout_rate} needs a dropout_key, but got none.
kernel_limits:
  - that: T in (float16, bfloat16)
    about: dtypes
    otherwise: the kernels take bfloat16 and float16, and q is {T}. Cast to one of those.
  - that: D in (32, 64, 128)
    otherwise: the kernels take a head dim of 32, 64 or 128, and q has {D}. Pad it with zeros.

forward:
  scratch: &scratch
    tile_summaries: {shape: [B, tiles, 4], dtype: int32}
    token_statistics: {shape: [B, H, tiles, 5, 64], dtype: float32}
    work_counters: {shape: [2], dtype: int32}
backward:
  gradients: [qkv, distance_bias]
  accumulates: [distance_bias]
  saves: [out, lse]
  scratch: *scratch

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - dims: {B: 4, Q: 20, H: 2, D: 32, distances: 9}
    types: {T: float16}
    arguments: {window: 7}
    with: [distance_bias, query_mask, key_mask]
