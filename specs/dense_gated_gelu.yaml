name: dense_gated_gelu
summary: A projection to values and their gates, and the values' exact GELU times the gates.

batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: The hidden states.}
  kernel: {shape: [K, 2, N], dtype: T, doc: The weights of the values and then the gates.}
outputs:
  out: {shape: [..., N], dtype: T, doc: gelu(values) * gates.}

kernel_limits:
  - that: K % 8 == 0 and N % 8 == 0
    otherwise: the kernel takes widths that are multiples of 8, and these are {K} and {N}.

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases: []  # tests/ops/gemm/test_epilogues.py has them, since transformations never reach this op
