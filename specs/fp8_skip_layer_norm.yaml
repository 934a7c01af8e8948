name: fp8_skip_layer_norm
summary: "`skip_layer_norm`, which also gives its rows in e4m3."

batch: [...]
types:
  T: [float16, bfloat16, float32]
inputs:
  x: {shape: [..., E], dtype: T}
  skip: {shape: [..., E], dtype: T}
  gamma: {shape: [E], dtype: T}
  beta: {shape: [E], dtype: T}
outputs:
  out: {shape: [..., E], dtype: T}
  rounded: {shape: [..., E], dtype: float8_e4m3fn}
  scales: {shape: [...], dtype: float32}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-12, doc: Added to the variance.}

kernel_limits:
  - that: T in (float16, bfloat16)
    about: dtypes
    otherwise: the kernel takes bfloat16 and float16, and this is {T}.
  - that: E % 8 == 0 and E <= 2048
    otherwise: the kernel takes a width that is a multiple of 8 and at most 2048, and this is {E}.

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2, float8_e4m3fn: 7.0e-2}
cases: []  # tests/ops/test_fp8.py has them
