name: dense_rotary
summary: The projection to q, k and v, with q and k rotated by their positions.

batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: The hidden states.}
  kernel: {shape: [K, 3, H, D], dtype: T, doc: The projection's weights.}
  rotation: {shape: [..., D], dtype: float32, doc: The cosine and sine of each angle in turn.}
outputs:
  out: {shape: [..., 3, H, D], dtype: T, doc: Channel i of a head turns with channel i + D/2.}

constraints:
  - that: D % 2 == 0
    otherwise: the head dim must be even, but is {D}.
kernel_limits:
  - that: K % 8 == 0 and D in (32, 64)
    otherwise: the kernel takes a multiple of 8 and a head dim of 32 or 64, and has {K} and {D}.

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases: []  # tests/ops/gemm/test_epilogues.py has them, since transformations never reach this op
