name: fp8_dense_gated
summary: "`dense_gated` from e4m3 to e4m3, with a scale and a bias for each gate and each value."

includes:
  gemm: [gate]
batch: [...]
types:
  T: [float16, bfloat16, float32]
inputs:
  x: {shape: [..., K], dtype: float8_e4m3fn}
  kernel: {shape: [2, N, K], dtype: float8_e4m3fn, doc: The gates' weights and then the values'.}
  kernel_scales: {shape: [2, N], dtype: float32}
  bias: {shape: [2, N], dtype: T}
outputs:
  out: {shape: [..., N], dtype: float8_e4m3fn}

kernel_limits:
  - that: T in (float16, bfloat16)
    about: dtypes
    otherwise: the kernel takes bfloat16 and float16, and this is {T}.
  - that: K % 16 == 0 and N % 16 == 0
    otherwise: the kernel takes widths that are multiples of 16, and these are {K} and {N}.

tolerances: {float8_e4m3fn: 7.0e-2}
cases: []  # tests/ops/test_fp8.py has them
