name: dense_deferred_norm
summary: A projection, its residual connection, and all of their RMSNorm but the division.

batch: [...]
types:
  T: [bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: What a sublayer projects last.}
  kernel: {shape: [K, E], dtype: T, doc: The projection's weights.}
  skip: {shape: [..., E], dtype: T, doc: The residual.}
  gamma: {shape: [E], dtype: T, doc: The norm's scale.}
outputs:
  out: {shape: [..., E], dtype: T, doc: sum * gamma.}
  sum: {shape: [..., E], dtype: T, doc: x @ kernel + skip.}
  squares:
    shape: [..., "ceil_div(E, 128)"]
    dtype: float32
    doc: The sum of squares of each 128 columns of `sum`.

kernel_limits:
  - that: K % 8 == 0 and E % 8 == 0
    otherwise: the kernel takes widths that are multiples of 8, and these are {K} and {E}.

tolerances: {float32: 1.0e-4, bfloat16: 2.0e-2}
cases: []  # tests/ops/gemm/test_rms_endings.py has them, since transformations never reach this op
