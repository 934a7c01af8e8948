name: rms_norm
summary: RMSNorm, with the residual connection before it.

batch: [...]
types:
  T: [float32, float16, bfloat16, float64]
inputs:
  x: {shape: [..., E], dtype: T, doc: The rows to normalise.}
  gamma: {shape: [E], dtype: [float32, T], doc: The scale.}
  skip: {shape: [..., E], dtype: T, optional: true, doc: Added before the norm.}
outputs:
  out: {shape: [..., E], dtype: T, doc: RMSNorm(x + skip).}
  sum: {shape: [..., E], dtype: T, when: return_sum, doc: x + skip.}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-6, doc: Added to the mean square.}
  return_sum: {type: flag, default: false, doc: Whether to return the sum too.}

backward:
  gradients: [x, gamma]
  same_gradient: {skip: x}
  scratch:
    partial_sums: {shape: ["min(min(rows, 2048), 128 + rows // 4)", 1, E], dtype: float32}

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - {dims: {...: [4, 6], E: 96}, types: {T: float32}, with: [skip], arguments: {return_sum: true}}
  - {dims: {...: [4, 3], E: 1024}, types: {T: bfloat16}}
