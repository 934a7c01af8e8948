name: skip_layer_norm_interleaved
summary: A residual connection and its LayerNorm in INT8, on planes of 32 channels.
answers_to: {library: TensorRT, name: CustomSkipLayerNormPluginDynamic, versions: [3, 4, 7, 8]}

batch: [..., T]
inputs:
  x:
    shape: [..., planes, T, 32]
    dtype: int8
    doc: A sublayer's output, with E = 32*planes channels a token.
    fix: jaxops.interleave makes this layout out of int8 [..., T, E].
  skip: {shape: [..., planes, T, 32], dtype: int8, doc: The residual.}
  gamma: {shape: [32*planes], dtype: [float32, float16], doc: The scale in channel order.}
  beta: {shape: [32*planes], dtype: [float32, float16], doc: The shift in channel order.}
  dq_scale_in: {shape: [], dtype: float32, range: {above: 0}, doc: The scale of x.}
  dq_scale_skip: {shape: [], dtype: float32, range: {above: 0}, doc: The scale of skip.}
  q_scale: {shape: [], dtype: float32, range: {above: 0}, doc: One over the scale of output.}
  q_skip_scale:
    shape: []
    dtype: float32
    range: {above: 0}
    optional: true
    doc: One over the scale of preln. Selects MTron.
outputs:
  output: {shape: [..., planes, T, 32], dtype: int8, doc: The quantised norm of the sum.}
  preln: {shape: [..., planes, T, 32], dtype: int8, when: q_skip_scale, doc: The quantised sum.}
attributes:
  eps: {type: float, range: {min: 0}, default: 1.1920928955078125e-07, doc: Added to the variance.}
kernel_limits:
  - that: planes <= 2048
    otherwise: the kernel takes at most 2048 planes (65,536 channels), and x has {planes}.

tolerances: {int8: 1}
cases:
  - dims: {...: [4], planes: 24, T: 12}
    arguments: {dq_scale_in: 0.02, dq_scale_skip: 0.03, q_scale: 40.0}
  - dims: {...: [4], planes: 32, T: 8}
    arguments: {dq_scale_in: 0.02, dq_scale_skip: 0.03, q_scale: 40.0, q_skip_scale: 24.0}
