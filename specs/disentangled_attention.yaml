name: disentangled_attention
summary: Adds DeBERTa's two position terms to its content scores.
answers_to: {library: TensorRT, name: DisentangledAttention_TRT, versions: [1, 2]}

batch: [...]
types:
  T: [float32, float16, bfloat16, int8, float64]
inputs:
  c2c: {shape: [..., Q, K], dtype: T, doc: Queries times keys. TensorRT's data0.}
  c2p: {shape: [..., Q, 2*span], dtype: T, doc: Queries times position keys. TensorRT's data1.}
  p2c: {shape: [..., K, 2*span], dtype: T, doc: Keys times position queries. TensorRT's data2.}
  factor: {shape: [], dtype: float32, range: {min: 0}, doc: Multiplies the sum.}
outputs:
  scores: {shape: [..., Q, K], dtype: T, doc: The scaled sum.}
attributes:
  span: {type: int, range: {min: 1, max: 1048576}, doc: Slots on each side of distance 0.}
  max_position:
    type: int
    range: {min: 1, max: 1048576}
    default: null
    doc: The distance that the last logarithmic bucket reaches, by default 2*span.
  log_buckets: {type: flag, default: true, doc: Whether far distances share slots.}
derived:
  P: max_position or 2*span
  linear: span // 2
constraints:
  - that: not log_buckets or span == 1 or P - 1 > linear
    otherwise: >-
      max_position must be above span // 2 + 1 for logarithmic buckets, but got {P} with span {span}.
      Raise it, or pass log_buckets=False.

forward:
  constants:
    slots: {shape: [distances], dtype: int32}
backward:
  gradients: [c2c, c2p, p2c]
  constants:
    starts: {shape: [boundaries], dtype: int32}

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2, int8: 0}
cases:
  - {dims: {...: [4], Q: 64, K: 64}, types: {T: float32}, arguments: {span: 4, factor: 0.1}}
  - {dims: {...: [4], Q: 128, K: 128}, types: {T: float32}, arguments: {span: 8, factor: 0.05}}
  - {dims: {...: [4], Q: 64, K: 64}, types: {T: float16}, arguments: {span: 4, factor: 0.1}}
