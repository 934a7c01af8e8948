name: dense_gated
summary: Projections to gates and to values, and the gates' activation times the values.

includes:
  gemm: [row_scales, gate]
batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: The hidden states.}
  kernel: {shape: [K, halves, N], dtype: T, doc: "The gates' weights, and then the values'."}
  up: {shape: [K, N], dtype: T, optional: true, doc: "The values' weights, if they lie apart."}
outputs:
  out: {shape: [..., N], dtype: T, doc: activation(gates) * values.}

constraints:
  - that: halves == (1 if up else 2)
    otherwise: kernel must have two halves, or one with `up`, but has {halves}.
kernel_limits:
  - that: K % 8 == 0 and N % 8 == 0
    otherwise: the kernel takes widths that are multiples of 8, and these are {K} and {N}.

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases:  # tests/ops/gemm/test_epilogues.py has more
  - {dims: {...: [4, 6], K: 64, halves: 1, N: 64}, with: [up]}
