name: bert_emb_layer_norm
summary: BERT's embeddings and their LayerNorm, sequence first, with a mask for fused attention.
answers_to: {library: TensorRT, name: CustomEmbLayerNormPluginDynamic, versions: [1, 6]}

batch: [B]
types:
  T: [float32, float64]
inputs:
  token_id: {shape: [S, B], dtype: int32, doc: Rows of the word table.}
  segment_id: {shape: [S, B], dtype: int32, doc: Rows of the token type table.}
  input_mask: {shape: [S, B], dtype: [int32, bool], doc: 1 for a real token and 0 for padding.}
  word_embeddings: {shape: [V, E], dtype: T, doc: The word table.}
  token_type_embeddings: {shape: [Vt, E], dtype: T, doc: The token type table.}
  position_embeddings: {shape: [Pmax, E], dtype: T, doc: The position table.}
  gamma: {shape: [E], dtype: [float32, T, Out], doc: The scale.}
  beta: {shape: [E], dtype: [float32, T, Out], doc: The shift.}
outputs:
  embedded_input: {shape: [S, B, E, 1, 1], dtype: Out, doc: The normalised sum.}
  mask_idx: {shape: [B, W], dtype: int32, doc: Lengths or the packed mask.}
attributes:
  output_fp16: {type: flag, default: false, doc: Whether embedded_input is float16.}
  full_mask: {type: flag, default: false, doc: Requires the packed mask.}
  mha_type_id:
    type: int
    range: {min: 0, max: 2}
    default: 0
    doc: 1 and 2 ask for the packed mask if S allows it.
  eps: {type: float, range: {min: 0}, default: 1.0e-12, doc: Added to the variance.}
derived:
  Out: float16 if output_fp16 else float32
  packed: S in (64, 96, 128, 384) and (full_mask or mha_type_id != 0)
  W: (6144 if S == 384 else 512) if packed else 1
constraints:
  - that: S <= Pmax
    otherwise: >-
      token_id has {S} positions, but position_embeddings has only {Pmax} rows. The sequence is the
      first axis.
  - that: packed or not full_mask
    otherwise: full_mask needs a sequence length of 64, 96, 128 or 384, but got {S}. Pad to one.
  - that: V > 0 and Vt > 0 and Pmax > 0
    otherwise: >-
      word_embeddings, token_type_embeddings and position_embeddings must have at least 1 row each,
      but have {V}, {Vt} and {Pmax}.

backward:
  gradients: [word_embeddings, token_type_embeddings, position_embeddings, gamma, beta]
  accumulates: [word_embeddings, token_type_embeddings, position_embeddings]
  scratch:
    partial_sums: {shape: ["min(min(rows * S, 1024), 128 + rows * S // 4)", 3, E], dtype: float32}

tolerances: {float32: 1.0e-5, float16: 1.0e-2, int32: 0}
cases:
  - {dims: {S: 20, B: 4, E: 128, V: 100, Vt: 2, Pmax: 20}, types: {T: float32}}
  - dims: {S: 128, B: 4, E: 32, V: 100, Vt: 2, Pmax: 128}
    types: {T: float32}
    arguments: {output_fp16: true, full_mask: true}
