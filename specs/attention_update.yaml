name: attention_update
summary: Merges attention over disjoint sets of keys.
answers_to: {library: CANN, name: AttentionUpdate}

batch: [...]
inputs:
  lse:
    shape: [...]
    dtype: [float32, float16, bfloat16, float64]
    repeated: sp
    doc: The natural log of each part's softmax denominator. Infinite for an empty part.
  go:
    shape: [..., D]
    dtype: [float32, float16, bfloat16, float64]
    repeated: sp
    doc: Each part's normalised output.
outputs:
  output: {shape: [..., D], dtype: out_dtype or widest(go), doc: The merged output.}
  lse_m:
    shape: [...]
    dtype: float64 if float64 in lse else float32
    when: update_type
    doc: The merged lse.
attributes:
  update_type: {type: int, range: {min: 0, max: 1}, default: 0, doc: 1 returns lse_m too.}
  sp: {type: int, range: {min: 1, max: 128}, default: null, doc: The number of parts.}
  out_dtype: {type: dtype, default: null, doc: The output's. By default the widest of go's.}
constraints:
  - that: sp >= 1 and sp <= 128
    otherwise: lse and go must have 1 to 128 parts (sp), but got {sp}. Merge in several steps.
  - that: not (float16 in go and bfloat16 in go)
    about: dtypes
    otherwise: go may mix float32 with one 16-bit type, but got both float16 and bfloat16.
  - that: not (float16 in lse and bfloat16 in lse)
    about: dtypes
    otherwise: lse may mix float32 with one 16-bit type, but got both float16 and bfloat16.

backward:
  gradients: [lse, go]

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases:
  - {dims: {...: [4, 6], D: 64, sp: 3}, arguments: {update_type: 1}}
  - {dims: {...: [4], D: 20, sp: 2}, stacked: true}
