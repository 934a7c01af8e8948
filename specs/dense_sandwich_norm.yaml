name: dense_sandwich_norm
summary: A projection and its residual connection, with an RMSNorm before the sum and one after.

batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: What a sublayer projects last.}
  kernel: {shape: [K, E], dtype: T, doc: The projection's weights.}
  inner_gamma: {shape: [E], dtype: [float32, T], doc: The scale of the projection's norm.}
  skip: {shape: [..., E], dtype: T, doc: The residual.}
  gamma: {shape: [E], dtype: [float32, T], doc: The scale of the sum's norm.}
outputs:
  out: {shape: [..., E], dtype: T, doc: RMSNorm(sum).}
  sum: {shape: [..., E], dtype: T, doc: RMSNorm(x @ kernel) + skip.}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-6, doc: Added to each mean square.}

kernel_limits:
  - that: K % 8 == 0 and E == 768
    otherwise: the kernel takes a multiple of 8 to a width of 768, and has {K} and {E}.

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases:  # tests/ops/gemm/test_rms_endings.py has more
  - {dims: {...: [4, 6], K: 64, E: 768}}
