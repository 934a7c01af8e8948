name: dense_skip_layer_norm
summary: A projection, its residual connection and their LayerNorm, in one kernel.

batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: What a sublayer projects last.}
  kernel: {shape: [K, E], dtype: T, doc: The projection's weights.}
  skip: {shape: [..., E], dtype: T, doc: The residual.}
  gamma: {shape: [E], dtype: [float32, T], doc: The scale.}
  beta: {shape: [E], dtype: [float32, T], doc: The shift.}
  bias: {shape: [E], dtype: [float32, T], optional: true, doc: The projection's bias.}
outputs:
  out: {shape: [..., E], dtype: T, doc: LayerNorm(x @ kernel + skip + bias).}
  sum: {shape: [..., E], dtype: T, when: return_sum, doc: x @ kernel + skip + bias.}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-12, doc: Added to the variance.}
  return_sum: {type: flag, default: false, doc: Whether to return the sum too.}

kernel_limits:
  - that: K % 8 == 0 and E in (384, 768, 1024)
    otherwise: >-
      the kernel takes a multiple of 8 to a width of 384, 768 or 1024, and has {K} and {E}.

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases: []  # tests/ops/gemm/test_endings.py has them, since transformations never reach this op
