name: dense_heads
summary: Three projections to q, k and v, with each head of q and k normalised and rotated.

includes:
  gemm: [row_scales, heads]
batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: The hidden states.}
  q_kernel: {shape: [K, H, D], dtype: T}
  k_kernel: {shape: [K, Hk, D], dtype: T}
  v_kernel: {shape: [K, Hk, D], dtype: T}
  q_bias: {shape: [H, D], dtype: T, optional: true}
  k_bias: {shape: [Hk, D], dtype: T, optional: true}
  v_bias: {shape: [Hk, D], dtype: T, optional: true}

kernel_limits:
  - that: K % 8 == 0 and D in (64, 128, 256)
    otherwise: >-
      the kernel takes a multiple of 8 and a head dim of 64, 128 or 256, and has {K} and {D}.

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases: []  # tests/ops/gemm/test_epilogues.py has them, since transformations never reach this op
