# What GEMMs in 16 bits and in 8 share.

row_scales:
  inputs:
    x_scales:
      shape: [...]
      dtype: float32
      optional: true
      doc: What each row of x is still to be multiplied by.

gate:
  attributes:
    activation:
      type: int
      range: {min: 0, max: 2}
      default: 0
      doc: "0 is the exact GELU, 1 the tanh GELU, and 2 SiLU."

heads:
  inputs:
    rotation: {shape: [..., D], dtype: float32, doc: The cosine and sine of each angle in turn.}
    q_gamma: {shape: [D], dtype: [float32, T], optional: true, doc: Of each head's RMSNorm.}
    k_gamma: {shape: [D], dtype: [float32, T], optional: true, doc: Likewise.}
  outputs:
    q_out: {shape: [..., H, D], dtype: T, doc: Channel i of a head turns with channel i + D/2.}
    k_out: {shape: [..., Hk, D], dtype: T, doc: Likewise.}
    v_out: {shape: [..., Hk, D], dtype: T, doc: Neither normalised nor turned.}
  attributes:
    eps: {type: float, range: {min: 0}, default: 1.0e-6, doc: Added to a head's mean square.}
  constraints:
    - that: D % 2 == 0
      otherwise: the head dim must be even, but is {D}.
