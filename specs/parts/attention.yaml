# What the specs of attention share. Each includes some of these.

common:
  batch: [B, H]
  types:
    T: [float16, bfloat16, float32, float64]
  inputs:
    query_mask:
      shape: [B, Q]
      dtype: [int32, bool]
      optional: true
      doc: The first of the pair `mask`. 0 is padding; other values number the texts in a row.
      fix: &mask_fix >-
        Pass as mask a tokenizer's attention_mask as it is, or a pair (query mask, key mask) if Q
        and K differ.
    key_mask:
      shape: [B, K]
      dtype: [int32, bool]
      optional: true
      doc: The second of the pair `mask`.
      fix: *mask_fix
    key_tiles:
      shape: [B, "ceil_div(Q, 64)", 2]
      dtype: int32
      optional: true
      doc: For each tile of 64 tokens, the first and the last tile that share a text with it.
  outputs:
    out: {shape: [B, Q, H, D], doc: The weighted values.}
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
  derived:
    tiles: ceil_div(Q, 64) + ceil_div(K, 64)
  constraints:
    - that: not key_tiles or Q == K
      otherwise: key_tiles is for self-attention, but got {Q} queries and {K} keys.
  kernel_limits:
    - that: T in (float16, bfloat16)
      about: dtypes
      otherwise: the kernels take bfloat16 and float16, and q is {T}. Cast to one of those.
  forward:
    scratch: &scratch
      tile_summaries: {shape: [B, tiles, 4], dtype: int32}
      token_statistics: {shape: [B, H, tiles, 5, 64], dtype: float32}
      work_counters: {shape: [2], dtype: int32}
  backward:
    saves: [out, lse]
    scratch: *scratch
  tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}

# q, k and v side by side, as one GEMM leaves them. Other specs state the three themselves.
joined:
  inputs:
    qkv: {shape: [B, Q, 3, H, D], dtype: T}
  derived: {K: Q}

distance_bias:
  inputs:
    distance_bias:
      shape: [H, columns]
      dtype: [float32, float64]
      optional: true
      doc: >-
        Added to the scaled scores, by distance from -R to R. One in the dtype of q is widened to
        float32.
  constraints:
    - that: not distance_bias or (columns % 2 == 1 and columns <= 8388609)
      otherwise: >-
        distance_bias must have 2R + 1 columns, for an R from 0 to 4194304, but got {columns}.
  backward:
    accumulates: [distance_bias]

tables:
  inputs:
    pos_q: {shape: [slots, H, D], dtype: T, optional: true, doc: Position queries. slots is 2*span.}
    pos_k: {shape: [slots, H, D], dtype: T, optional: true, doc: Position keys.}
  attributes:
    max_position:
      type: int
      range: {min: 1, max: 1048576}
      default: null
      doc: The distance that the last logarithmic bucket reaches, by default 2*span.
    log_buckets: {type: flag, default: true, doc: Whether far distances share slots.}
  derived:
    span: slots // 2 if pos_q or pos_k else 0
    m: span // 2
    P: max_position or 2*span
    tile_width: max(D, 64)
    # Tiles of each table, once it is expanded from slots to distances.
    blocks: min(2*ceil_div(distances // 2, 64) + 9, tiles + 4)
  constraints:
    - that: not (pos_q or pos_k) or (slots % 2 == 0 and span >= 1 and span <= 1048576)
      otherwise: >-
        pos_q and pos_k must have 2*span rows, for a span from 1 to 1048576, but got {slots} rows.
    - that: not log_buckets or span <= 1 or P - 1 > m
      otherwise: >-
        max_position must be above span // 2 + 1 for logarithmic buckets, but got {P} with span
        {span}. Raise it, or pass log_buckets=False.
    # An odd span's last bucket starts at m * ((P - 1) / m)**(m / (m - 1)), which must be below 2**22.
    - that: >-
        not (log_buckets and span % 2 and m > 1 and m < 11) or (P - 1)**m < m * 2**(22*(m - 1))
      otherwise: >-
        max_position must let the slots stop changing within a distance of 4194304, but got {P} with
        span {span}. Lower it, or use an even span.
  kernel_limits:
    - that: D in (32, 64, 128)
      otherwise: the kernels take a head dim of 32, 64 or 128, and q has {D}. Pad it with zeros.
  forward: &expansion
    constants:
      slot_table: {shape: [distances], dtype: int32}
    scratch:
      expanded_tables: {shape: [H, 2, blocks, 64, tile_width], dtype: T, when: pos_q or pos_k}
  backward: *expansion

# What only the kernels without tables can do.
no_tables:
  attributes:
    is_causal: {type: flag, default: false, doc: Whether a query attends to no later key.}
    window:
      type: int
      pair: true
      range: {min: 0, max: 2147483647}
      default: null
      doc: How far to the left and to the right a query attends.
  kernel_limits:
    - that: D % 8 == 0 and D <= 256
      otherwise: >-
        the kernels take a head dim that is a multiple of 8, up to 256, and q has {D}. Pad a smaller
        one with zeros.
    - that: D <= 128 or (use_wgmma and has_wgmma)
      otherwise: a head dim above 128 needs the wgmma kernels of an H100 or H200, and q has {D}.
  backward:
    kernel_limits:
      - that: D <= 128
        otherwise: the backward kernels take a head dim up to 128, and q has {D}.

dropout:
  inputs:
    seeds: {shape: [B, H, 4], dtype: uint32, optional: true, doc: Drawn from `dropout_key`.}
  attributes:
    dropout_rate: {type: float, range: {min: 0, below: 1}, default: 0.0, doc: The share dropped.}
  constraints:
    - that: seeds or not dropout_rate
      otherwise: dropout_rate {dropout_rate} needs a dropout_key, but got none.

any_card:
  attributes:
    use_wgmma:
      type: flag
      default: true
      doc: False runs on an H100 the kernels that other cards run.

# For attention over a block of the keys, which is then merged with others.
blocks:
  inputs:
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
  outputs:
    out: {dtype: out_dtype or T}
  attributes:
    out_dtype: {type: dtype, default: null, doc: The dtype of q or float32.}
    key_splits:
      type: int
      range: {min: 1, max: 128}
      default: null
      doc: How many chunks of the keys to attend to side by side. By default enough to fill an H100.
  constraints:
    - that: not out_dtype or out_dtype in (T, float32)
      about: dtypes
      otherwise: out_dtype must be that of q, {T}, or float32, but got {out_dtype}.
  backward:
    scratch:
      rounded_d_out: {shape: [B, Q, H, D], dtype: T, when: out_dtype == float32}
