name: skip_layer_norm
summary: A residual connection and its LayerNorm.

batch: [...]
types:
  T: [float32, float16, bfloat16, float64]
inputs:
  x: {shape: [..., E], dtype: T, doc: A sublayer's output.}
  skip: {shape: [..., E], dtype: T, doc: The residual.}
  gamma: {shape: [E], dtype: [float32, T], doc: The scale.}
  beta: {shape: [E], dtype: [float32, T], doc: The shift.}
  bias: {shape: [E], dtype: [float32, T], optional: true, doc: Added before the norm.}
outputs:
  out: {shape: [..., E], dtype: T, doc: LayerNorm(x + skip + bias).}
  sum: {shape: [..., E], dtype: T, when: return_sum, doc: x + skip + bias.}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-12, doc: Added to the variance.}
  return_sum: {type: flag, default: false, doc: Whether to return the sum too.}

backward:
  gradients: [x, gamma, beta, bias]
  same_gradient: {skip: x}
  scratch:
    partial_sums: {shape: ["min(min(rows, 1024), 128 + rows // 4)", 3, E], dtype: float32}

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - {dims: {...: [4, 6], E: 96}, types: {T: float32}, with: [bias], arguments: {return_sum: true}}
  - {dims: {...: [4, 3], E: 768}, types: {T: bfloat16}}
