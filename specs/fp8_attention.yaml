name: fp8_attention
summary: Self-attention of joined q, k and v with any bias, whose result is rounded to e4m3.

includes:
  attention: [joined, distance_bias, common, tables]
types:
  T: [float16, bfloat16, float32]
outputs:
  out: {dtype: float8_e4m3fn}
constraints:
  - that: not distance_bias or not (pos_q or pos_k)
    otherwise: distance_bias must come without tables.
backward: null

tolerances: {float8_e4m3fn: 7.0e-2}
cases:
  - dims: {B: 4, Q: 20, K: 20, H: 2, D: 32, slots: 16}
    types: {T: bfloat16}
    with: [pos_q, pos_k, query_mask, key_mask]
