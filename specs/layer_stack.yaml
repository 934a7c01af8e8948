name: layer_stack
summary: A model's embeddings and all of its layers, for few tokens, as one chain of kernels.

batch: [B]
types:
  T: [float16, bfloat16]
inputs:
  ids: {shape: [B, S], dtype: int32, doc: Rows of word_table. Each row's texts lie end to end.}
  type_ids: {shape: [B, S], dtype: int32, optional: true, doc: Rows of type_table. By default 0.}
  ends:
    shape: [B, N]
    dtype: int32
    doc: The column after each text's last token, in order. The rest of the row is padding.
  key_counts:
    shape: [B, N]
    dtype: int32
    optional: true
    doc: How many tokens at the start of each text are keys. By default all.

  word_table: {shape: [V, E], dtype: T, doc: Word embeddings.}
  type_table: {shape: [Vt, E], dtype: T, optional: true, doc: Token type embeddings.}
  position_table: {shape: [P, E], dtype: T, optional: true, doc: Position embeddings.}
  rotation:
    shape: [Pr, D]
    dtype: float32
    optional: true
    doc: For each position, the cosine and the sine of each angle by which queries and keys turn.
  local_rotation:
    {shape: [Pr, D], dtype: float32, optional: true, doc: The same for the local layers.}
  distance_bias:
    shape: [H, columns]
    dtype: float32
    optional: true
    doc: Added to the scaled scores, by distance from -R to R.

  query:
    shape: [E, query_width]
    dtype: T
    repeated: L
    doc: Each layer's kernel for queries. Without key and value, theirs follow in its columns.
  key: {shape: [E, Hk * D], dtype: T, repeated: L, optional: true, doc: Those for keys.}
  value: {shape: [E, Hk * D], dtype: T, repeated: L, optional: true, doc: Those for values.}
  output: {shape: [H * D, E], dtype: T, repeated: L, doc: Attention's output projections.}
  first:
    shape: [E, first_width]
    dtype: T
    repeated: L
    doc: The feed-forward's kernels before its activation. If is_gated, second may follow in them.
  second:
    {shape: [E, I], dtype: T, repeated: L, optional: true, doc: Those whose results are gated.}
  down: {shape: [I, E], dtype: T, repeated: L, doc: The feed-forward's output projections.}

  biases:
    shape: [L, qkv_width + E + up_width + E]
    dtype: float32
    optional: true
    doc: Those of a layer's kernels, in the order above.
  gammas:
    shape: [2 * L + 1, E]
    dtype: float32
    doc: The scale of the norm after the embeddings, and of that after each sublayer's residual sum.
  betas:
    shape: [2 * L + 1, E]
    dtype: float32
    optional: true
    doc: Their shifts. Without them the norms are RMSNorms.
  output_gammas:
    shape: [2 * L, E]
    dtype: float32
    optional: true
    doc: The scales of RMSNorms on each sublayer's result, before it is added.
  head_gammas:
    shape: [2 * L, D]
    dtype: float32
    optional: true
    doc: Those on each layer's heads of queries, and of keys, before they turn.
outputs:
  out: {shape: [B, S, E], dtype: T, doc: The last norm's result.}
attributes:
  H: {type: int, range: {min: 1}, doc: The heads of queries.}
  Hk: {type: int, range: {min: 1}, doc: The heads of keys and of values.}
  D: {type: int, range: {min: 1}, doc: The width of a head.}
  is_post_norm: {type: flag, doc: Whether the residual stream goes on from each norm's result.}
  norms_embeddings: {type: flag, doc: Whether it starts from the first norm's result.}
  word_scale: {type: float, range: {above: 0}, default: 1.0, doc: Multiplies the words' embeddings.}
  first_position:
    type: int
    range: {min: 0, max: 2147483647}
    default: 0
    doc: The row of position_table for a text's first token.
  is_gated: {type: flag, default: false, doc: Whether the activation multiplies a second half.}
  activation:
    {type: int, range: {min: 0, max: 4}, doc: "None, GELU, GELU by tanh, SiLU or ReLU."}
  is_causal: {type: flag, default: false, doc: Whether a query attends to no later key.}
  local_layers:
    {type: int, range: {min: 0}, default: 0, doc: A bit for each layer that has the window.}
  window:
    type: int
    range: {min: 0, max: 2147483647}
    default: 0
    doc: How far to either side a query of a local layer attends.
  scale: {type: float, range: {above: 0}, doc: Multiplies the scores.}
  eps: {type: float, range: {min: 0}, doc: Added to each variance or mean square.}
derived:
  qkv_width: (H + 2 * Hk) * D
  up_width: 2 * I if is_gated else I
constraints:
  - that: N > 0 and N <= S and (not rotation or S <= Pr)
    otherwise: ends must have 1 to {S} columns, and a rotation at least {S} rows.
  - that: H % Hk == 0
    otherwise: Hk must divide H, but they are {Hk} and {H}.
  - that: (key and value and query_width == H * D) or (not key and not value and query_width == qkv_width)
    otherwise: query must have H * D columns beside key and value, or else theirs too.
  - that: first_width + (I if second else 0) == up_width
    otherwise: first and second must have {up_width} columns between them.
  - that: rotation or not (head_gammas or local_rotation)
    otherwise: head_gammas and local_rotation need a rotation.
  - that: not distance_bias or columns % 2 == 1
    otherwise: distance_bias must have 2R + 1 columns, but got {columns}.

kernel_limits:
  - that: D in (32, 64, 128, 256)
    otherwise: the kernels take heads of 32, 64, 128 or 256, and these have {D}.
  - that: E % 32 == 0 and I % 32 == 0 and E <= 1024 and max(I, H * D) <= 8192
    otherwise: >-
      the kernels take widths that are multiples of 32, up to 1024 between layers and 8192 inside
      them, and these are {E} and {I}.
  - that: L < 64 and B * S <= 512
    otherwise: the kernels take up to 63 layers and 512 tokens, and got {L} and {B} rows of {S}.
forward:
  scratch:
    placed_tokens: {shape: [B, S, 5], dtype: int32}
    stream: {shape: [B, S, E], dtype: float32}
    qkv: {shape: [B, S, qkv_width], dtype: T}
    context: {shape: [B, S, H * D], dtype: T}
    inner: {shape: [B, S, I], dtype: T}
    partial_sums: {shape: [B, S, 8 * E], dtype: float32}

tolerances: {float16: 1.0e-2, bfloat16: 4.0e-2}
cases: []  # tests/ops/test_layer_stack.py has them, since transformations never reach this op
