name: flash_attention
summary: Attention with packed texts, a window or a bias by distance, in linear memory.

batch: [B, H]
types:
  T: [float16, bfloat16, float32, float64]
inputs:
  q: {shape: [B, Q, H, D], dtype: T, doc: Queries.}
  k: {shape: [B, K, H, D], dtype: T, doc: Keys.}
  v: {shape: [B, K, H, D], dtype: T, doc: Values.}
  distance_bias:
    shape: [H, distances]
    dtype: [float32, float64]
    optional: true
    doc: >-
      Added to the scaled scores, by distance from -R to R. One in the dtype of q is widened to
      float32.
  query_mask:
    shape: [B, Q]
    dtype: [int32, bool]
    optional: true
    doc: The first of the pair `mask`. 0 is padding; other values number the texts in a row.
    fix: &mask_fix >-
      Pass as mask a tokenizer's attention_mask as it is, or a pair (query mask, key mask) if Q and
      K differ.
  key_mask:
    shape: [B, K]
    dtype: [int32, bool]
    optional: true
    doc: The second of the pair `mask`.
    fix: *mask_fix
  q_offset:
    shape: []
    dtype: int32
    range: &offset_range {min: -536870912, max: 536870912}
    optional: true
    doc: The position of the first query, by default 0.
  k_offset:
    shape: []
    dtype: int32
    range: *offset_range
    optional: true
    doc: The position of the first key, by default 0.
  seeds: {shape: [B, H, 4], dtype: uint32, optional: true, doc: Drawn from `dropout_key`.}
outputs:
  out: {shape: [B, Q, H, D], dtype: out_dtype or T, doc: The weighted values.}
  lse:
    shape: [B, Q, H]
    dtype: float64 if T == float64 else float32
    doc: The natural log of the softmax denominator.
attributes:
  scale:
    type: float
    range: {above: 0}
    default: null
    doc: Multiplies the scores. By default 1 / sqrt(D).
  window:
    type: int
    range: {min: 0, max: 2147483647}
    default: null
    doc: The farthest distance that a query attends to.
  dropout_rate: {type: float, range: {min: 0, below: 1}, default: 0.0, doc: The share dropped.}
  out_dtype: {type: dtype, default: null, doc: The dtype of q or float32.}
  key_splits:
    type: int
    range: {min: 1, max: 128}
    default: null
    doc: How many chunks of the keys to attend to side by side. By default enough to fill an H100.
  use_wgmma:
    type: flag
    default: true
    doc: False runs on an H100 the kernels that other cards run.
derived:
  tiles: ceil_div(Q, 64) + ceil_div(K, 64)
constraints:
  - that: not distance_bias or (distances % 2 == 1 and distances <= 8388609)
    otherwise: >-
      distance_bias must have 2R + 1 columns, for an R from 0 to 4194304, but got {distances}.
  - that: not out_dtype or out_dtype in (T, float32)
    about: dtypes
    otherwise: out_dtype must be that of q, {T}, or float32, but got {out_dtype}.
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
  gradients: [q, k, v, distance_bias]
  accumulates: [distance_bias]
  saves: [out, lse]
  scratch:
    <<: *scratch
    rounded_d_out: {shape: [B, Q, H, D], dtype: T, when: out_dtype == float32}

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - dims: {B: 4, Q: 12, K: 20, H: 2, D: 32, distances: 9}
    types: {T: float16}
    with: [distance_bias, query_mask, key_mask]
  - {dims: {B: 4, Q: 40, K: 40, H: 2, D: 32}, types: {T: bfloat16}, arguments: {window: 5}}
