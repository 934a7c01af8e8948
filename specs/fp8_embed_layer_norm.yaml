name: fp8_embed_layer_norm
summary: "`embed_layer_norm`, which also gives its rows in e4m3."

batch: [...]
types:
  T: [float16, bfloat16, float32]
inputs:
  token_ids: {shape: [..., S], dtype: int32}
  word_table: {shape: [V, E], dtype: T}
  gamma: {shape: [E], dtype: T}
  beta: {shape: [E], dtype: T}
  type_ids: {shape: [..., S], dtype: int32, optional: true}
  type_table: {shape: [Vt, E], dtype: T, optional: true}
  position_table: {shape: [Pmax, E], dtype: T, optional: true}
  position_ids: {shape: [..., S], dtype: int32, optional: true}
  mask: {shape: [..., S], dtype: [int32, bool], optional: true}
outputs:
  out: {shape: [..., S, E], dtype: T}
  rounded: {shape: [..., S, E], dtype: float8_e4m3fn}
  scales: {shape: [..., S], dtype: float32}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-12, doc: Added to the variance.}
constraints:
  - that: (type_table or not type_ids) and (not position_table) == (not position_ids)
    otherwise: type_ids must come with its table, and position_ids and position_table together.
  - that: V > 0 and (not type_table or Vt > 0) and (not position_table or Pmax > 0)
    otherwise: each table must have at least 1 row, but one has 0.

kernel_limits:
  - that: T in (float16, bfloat16)
    about: dtypes
    otherwise: the kernel takes bfloat16 and float16, and this is {T}.
  - that: E % 8 == 0 and E <= 2048
    otherwise: the kernel takes a width that is a multiple of 8 and at most 2048, and this is {E}.

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2, float8_e4m3fn: 7.0e-2}
cases: []  # tests/ops/test_fp8.py has them
