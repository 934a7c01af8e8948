name: fp8_dense
summary: A projection of e4m3 operands, with a scale for each row and for each output channel.

batch: [...]
types:
  T: [float16, bfloat16, float32]
inputs:
  x: {shape: [..., K], dtype: float8_e4m3fn}
  x_scales: {shape: [...], dtype: float32, optional: true, doc: By default 1.}
  kernel: {shape: [N, K], dtype: float8_e4m3fn}
  kernel_scales: {shape: [N], dtype: float32}
  bias: {shape: [N], dtype: T}
outputs:
  out: {shape: [..., N], dtype: float8_e4m3fn if gelu else T}
attributes:
  gelu: {type: flag, default: false, doc: "Whether to give the result's GELU, for the next GEMM."}

kernel_limits:
  - that: T in (float16, bfloat16)
    about: dtypes
    otherwise: the kernel takes bfloat16 and float16, and this is {T}.
  - that: K % 16 == 0 and N % 16 == 0
    otherwise: the kernel takes widths that are multiples of 16, and these are {K} and {N}.

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2, float8_e4m3fn: 7.0e-2}
cases: []  # tests/ops/test_fp8.py has them
