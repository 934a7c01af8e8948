name: bias_gelu
summary: A bias and the exact GELU, in one pass.

batch: [...]
types:
  T: [float32, float16, bfloat16, float64]
inputs:
  x: {shape: [..., E], dtype: T, doc: A projection's output.}
  bias: {shape: [E], dtype: [float32, T], optional: true, doc: That projection's bias.}
outputs:
  out: {shape: [..., E], dtype: T, doc: gelu(x + bias).}

backward:
  gradients: [x, bias]
  scratch:
    partial_sums: {shape: ["min(512, ceil_div(rows, 4))", E], dtype: float32, when: bias}

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - {dims: {...: [4, 6], E: 96}, types: {T: float32}, with: [bias]}
  - {dims: {...: [4, 3], E: 3072}, types: {T: bfloat16}}
