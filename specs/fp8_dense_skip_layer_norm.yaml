name: fp8_dense_skip_layer_norm
summary: "`fp8_dense` and then `fp8_skip_layer_norm`, in one kernel."

batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: float8_e4m3fn}
  kernel: {shape: [E, K], dtype: float8_e4m3fn}
  kernel_scales: {shape: [E], dtype: float32}
  bias: {shape: [E], dtype: T}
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
  - that: K % 16 == 0 and E in (384, 768)
    otherwise: the kernel takes a multiple of 16 to a width of 384 or 768, and has {K} and {E}.

tolerances: {float32: 1.0e-2, float16: 1.0e-2, bfloat16: 2.0e-2, float8_e4m3fn: 7.0e-2}
cases: []  # tests/ops/test_fp8.py has them
