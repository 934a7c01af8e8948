name: dense_after_attention
summary: >-
  A post-norm layer's output projection, feed-forward and both norms, and the next layer's first
  projection, in one kernel.

batch: [...]
types:
  T: [float16, bfloat16]
inputs:
  x: {shape: [..., K], dtype: T, doc: The attention's results.}
  skip: {shape: [..., E], dtype: T, doc: The layer's input.}
  kernel: {shape: [K, E], dtype: T, doc: The attention's output projection.}
  bias: {shape: [E], dtype: [float32, T]}
  gamma: {shape: [E], dtype: [float32, T], doc: Of h = LayerNorm(x @ kernel + bias + skip).}
  beta: {shape: [E], dtype: [float32, T]}
  up_kernel: {shape: [E, N], dtype: T, doc: Of wide = gelu(h @ up_kernel + up_bias).}
  up_bias: {shape: [N], dtype: [float32, T]}
  down_kernel: {shape: [N, E], dtype: T}
  down_bias: {shape: [E], dtype: [float32, T]}
  down_gamma: {shape: [E], dtype: [float32, T]}
  down_beta: {shape: [E], dtype: [float32, T]}
  next_kernel: {shape: [E, M], dtype: T, optional: true, doc: "The next layer's q, k and v."}
  next_bias: {shape: [M], dtype: T, optional: true}
outputs:
  out: {shape: [..., E], dtype: T, doc: LayerNorm(wide @ down_kernel + down_bias + h).}
  next_out: {shape: [..., M], dtype: T, when: next_kernel, doc: out @ next_kernel + next_bias.}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-12, doc: Added to each variance.}

constraints:
  - that: (next_kernel and next_bias) or not (next_kernel or next_bias)
    otherwise: next_kernel and next_bias must be given together.
kernel_limits:
  - that: E == 384 and K % 8 == 0 and K <= E and N % 64 == 0 and (not next_kernel or M % 64 == 0)
    otherwise: >-
      the kernel takes a width of 384, from a multiple of 8 that is no larger, and widens it to
      multiples of 64. It has {E} from {K}, and {N}.

tolerances: {float16: 1.0e-2, bfloat16: 2.0e-2}
cases:  # tests/ops/gemm/test_after_attention.py has the rest
  - dims: {...: [4, 6], K: 64, E: 384, N: 128, M: 64}
    types: {T: float16}
    with: [next_kernel, next_bias]
