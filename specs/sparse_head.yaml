name: sparse_head
summary: A masked LM's decoder and SPLADE's maximum over each text, in one kernel.

batch: [R]
types:
  T: [float16, bfloat16]
inputs:
  vectors: {shape: [R, S, E], dtype: T, doc: The decoder's input for each token.}
  table: {shape: [V, E], dtype: T, doc: Its weights for each word.}
  bias: {shape: [V], dtype: [float32, T], optional: true, doc: Its bias.}
  text_indices:
    shape: [R, S]
    dtype: int32
    doc: Which of its row's texts a token belongs to. Any other number stands for none.
outputs:
  out:
    shape: [R, texts, V]
    dtype: float32
    doc: log1p(relu(the largest logit among a text's tokens)), or 0 if it has none.
attributes:
  texts: {type: int, range: {min: 1, max: 1073741824}, doc: How many texts a row has room for.}

kernel_limits:
  - that: E % 8 == 0
    otherwise: the kernel takes a width that is a multiple of 8, and this is {E}.

tolerances: {float32: 1.0e-5, float16: 1.0e-2, bfloat16: 2.0e-2}
cases: []  # tests/ops/gemm/test_pooled_head.py has them, since no transformation reaches this op
