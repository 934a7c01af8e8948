name: max_sim
summary: ColBERT's score of each query with each document, in bounded memory.
includes: {attention: [any_card]}

batch: [N, A]
types:
  T: [float32, float16, bfloat16, float64]
inputs:
  queries: {shape: [A, Q, E], dtype: T, doc: A vector for each token of each query.}
  documents: {shape: [N, L, E], dtype: T, doc: A vector for each token of each document.}
  query_mask: {shape: [A, Q], dtype: [int32, bool], optional: true, doc: 0 is padding.}
  document_mask: {shape: [N, L], dtype: [int32, bool], optional: true, doc: 0 is padding.}
outputs:
  out: {shape: [A, N], dtype: float64 if T == float64 else float32, doc: The scores.}
  winners:
    shape: [A, N, Q]
    dtype: int32
    when: "False"
    doc: Kept only for a gradient. The document's best token for each of the query's, or L for none.

forward:
  scratch:
    piece_scores: {shape: [A, N, "ceil_div(Q, 32)"], dtype: float32, when: Q > 32}
backward:
  gradients: [queries, documents]
  saves: [winners]

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - dims: {N: 4, A: 2, Q: 3, L: 6, E: 16}
    types: {T: float32}
    with: [query_mask, document_mask]
  - {dims: {N: 4, A: 1, Q: 4, L: 9, E: 32}, types: {T: bfloat16}}
  - {dims: {N: 4, A: 2, Q: 33, L: 5, E: 8}, types: {T: float16}, with: [document_mask]}
