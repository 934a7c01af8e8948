name: embed_layer_norm
summary: Word, type and position embeddings, and their LayerNorm.

batch: [...]
types:
  T: [float32, float16, bfloat16, float64]
inputs:
  token_ids: {shape: [..., S], dtype: int32, doc: Rows of the word table.}
  word_table: {shape: [V, E], dtype: T, doc: Word embeddings.}
  gamma: {shape: [E], dtype: [float32, T, Out], doc: The scale.}
  beta: {shape: [E], dtype: [float32, T, Out], doc: The shift.}
  type_ids: {shape: [..., S], dtype: int32, optional: true, doc: By default 0.}
  type_table: {shape: [Vt, E], dtype: T, optional: true, doc: Token type embeddings.}
  position_table: {shape: [Pmax, E], dtype: T, optional: true, doc: Position embeddings.}
  position_ids: {shape: [..., S], dtype: int32, optional: true, doc: By default 0 to S-1.}
  mask: {shape: [..., S], dtype: [int32, bool], optional: true, doc: Rows where it is 0 are zeros.}
outputs:
  out: {shape: [..., S, E], dtype: Out, doc: The normalised sum.}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.0e-12, doc: Added to the variance.}
  dtype: {type: dtype, default: null, doc: The output's. By default the word table's.}
derived:
  Out: dtype or T
constraints:
  - that: type_table or not type_ids
    otherwise: type_ids needs a type_table, but got none. Pass one, or leave type_ids out.
  - that: position_table or not position_ids
    otherwise: position_ids needs a position_table, but got none. Pass one, or leave position_ids out.
  - that: not position_table or position_ids or S <= Pmax
    otherwise: >-
      token_ids has {S} positions, but position_table has only {Pmax} rows. Truncate the sequence,
      or pass position_ids.
  - that: V > 0 and (not type_table or Vt > 0) and (not position_table or Pmax > 0)
    otherwise: word_table, type_table and position_table must have at least 1 row, but one has 0.

backward:
  gradients: [word_table, gamma, beta, type_table, position_table]
  accumulates: [word_table, type_table, position_table]
  scratch:
    partial_sums: {shape: ["min(min(rows * S, 1024), 128 + rows * S // 4)", 3, E], dtype: float32}

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - dims: {...: [4], S: 20, E: 128, V: 100, Vt: 2, Pmax: 24}
    types: {T: float32}
    with: [type_ids, type_table, position_table, mask]
  - {dims: {...: [4], S: 9, E: 384, V: 50}, types: {T: bfloat16}}
