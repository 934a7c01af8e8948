name: fp8_flash_attention
summary: Self-attention with grouped keys, which may be causal, whose result is rounded to e4m3.

includes:
  attention: [common]
split_by: {H: Hk}
types:
  T: [float16, bfloat16, float32]
inputs:
  q: {shape: [B, Q, H, D], dtype: T}
  k: {shape: [B, Q, Hk, D], dtype: T}
  v: {shape: [B, Q, Hk, D], dtype: T}
outputs:
  out: {dtype: float8_e4m3fn}
attributes:
  is_causal: {type: flag, default: false, doc: Whether a query attends to no later key.}
derived: {K: Q}
constraints:
  - that: H == Hk or (Hk > 0 and H % Hk == 0)
    otherwise: k and v must have a number of heads that divides the {H} of q, but got {Hk}.
kernel_limits:
  - that: D in (64, 128)
    otherwise: the kernels take a head dim of 64 or 128, and q has {D}.
backward: null

tolerances: {float8_e4m3fn: 7.0e-2}
cases:
  - dims: {B: 4, Q: 20, K: 20, H: 4, Hk: 2, D: 64}
    types: {T: bfloat16}
    arguments: {is_causal: true}
    with: [query_mask, key_mask]
