name: fp8_dense_heads
summary: "`dense_heads` of e4m3 operands, with one kernel for q, k and v."

includes:
  gemm: [heads]
batch: [...]
types:
  T: [float16, bfloat16, float32]
inputs:
  x: {shape: [..., K], dtype: float8_e4m3fn}
  kernel: {shape: [heads, D, K], dtype: float8_e4m3fn, doc: "The heads of q, of k and of v."}
  kernel_scales: {shape: [heads, D], dtype: float32}
  bias: {shape: [heads, D], dtype: T}
attributes:
  key_heads: {type: int, range: {min: 1, max: 65536}, default: 1, doc: The heads of k and of v.}
derived: {Hk: key_heads, H: heads - 2*key_heads}

constraints:
  - that: H > 0
    otherwise: kernel must have over twice key_heads = {key_heads} heads, but has {heads}.
kernel_limits:
  - that: T in (float16, bfloat16)
    about: dtypes
    otherwise: the kernel takes bfloat16 and float16, and this is {T}.
  - that: K % 16 == 0 and D in (64, 128)
    otherwise: the kernel takes a multiple of 16 and a head dim of 64 or 128, and has {K} and {D}.

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases: []  # tests/ops/test_fp8.py has them
