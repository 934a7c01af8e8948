name: dense_gelu_backward
summary: A cotangent taken back through a projection and the GELU before it.

batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: The cotangent of the projection's result.}
  kernel: {shape: [N, K], dtype: T, doc: The projection's weights.}
  preactivation: {shape: [..., N], dtype: T, doc: The GELU's input without its bias.}
  bias: {shape: [N], dtype: [float32, T], doc: That bias.}
outputs:
  out: {shape: [..., N], dtype: T, doc: The gradient of the preactivation.}
  sums: {shape: [N], dtype: float32, doc: The gradient of the bias.}

kernel_limits:
  - that: K % 8 == 0 and N % 8 == 0
    otherwise: the kernel takes widths that are multiples of 8, and these are {K} and {N}.

forward:
  scratch:
    partial_sums: {shape: ["8 * ceil_div(rows, 256)", N], dtype: float32}

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases: []  # tests/ops/gemm/test_fused_feed_forward.py has them, since transformations never reach this op
