name: rotary
summary: Rotary position embeddings, with exact angles at any position.
has_kernel: false

batch: [..., S, H]
types:
  T: [float32, float16, bfloat16, float64]
inputs:
  x: {shape: [..., S, H, D], dtype: T, doc: Queries or keys.}
  positions:
    shape: [..., S]
    dtype: int32
    doc: Each token's position.
    fix: "To count from 0 in each row, pass jnp.broadcast_to(jnp.arange(S), x.shape[:-2])."
  frequencies:
    shape: [D // 2]
    dtype: [float32, float64]
    doc: The angle in radians of each pair of channels at position 1.
outputs:
  out: {shape: [..., S, H, D], dtype: T, doc: x with each pair of channels turned.}
constraints:
  - that: D % 2 == 0
    otherwise: "x must have an even head dim, since channels turn in pairs, but got {D}."

backward:
  gradients: [x, frequencies]

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - {dims: {...: [4], S: 6, H: 2, D: 16}, types: {T: float32}}
  - {dims: {...: [], S: 5, H: 3, D: 128}, types: {T: bfloat16}}
