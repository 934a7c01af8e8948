name: dense_gelu
summary: A projection, its bias and the exact GELU, in one kernel.

batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: The hidden states.}
  kernel: {shape: [K, N], dtype: T, doc: The projection's weights.}
  bias: {shape: [N], dtype: [float32, T], doc: Its bias.}
outputs:
  out: {shape: [..., N], dtype: T, doc: gelu(x @ kernel + bias).}
  preactivation: {shape: [..., N], dtype: T, when: return_preactivation, doc: x @ kernel.}
attributes:
  return_preactivation: {type: flag, default: false, doc: Whether to keep what derivatives need.}

kernel_limits:
  - that: K % 8 == 0 and N % 8 == 0
    otherwise: the kernel takes widths that are multiples of 8, and these are {K} and {N}.

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases: []  # tests/ops/gemm/test_dense_gelu.py has them, since transformations never reach this op
