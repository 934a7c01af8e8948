name: fp8_pre_norm
summary: A residual connection, and its RMSNorm without gamma in e4m3.

batch: [...]
types:
  T: [float16, bfloat16, float32]
inputs:
  x: {shape: [..., E], dtype: T}
  skip: {shape: [..., E], dtype: T, optional: true}
outputs:
  out:
    shape: [..., E]
    dtype: float8_e4m3fn
    doc: The norm times 448 / sqrt(E), which gives each row a length of 448 at most.
  sum: {shape: [..., E], dtype: T, when: skip}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-6, doc: Added to the mean square.}

kernel_limits:
  - that: T in (float16, bfloat16)
    about: dtypes
    otherwise: the kernel takes bfloat16 and float16, and this is {T}.
  - that: E % 8 == 0 and E <= 8192
    otherwise: the kernel takes a width that is a multiple of 8 and at most 8192, and this is {E}.

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2, float8_e4m3fn: 7.0e-2}
cases: []  # tests/ops/test_fp8.py has them
