"""The fused GEMMs, and when each stands in for its steps."""

# Importing a module registers its op and its fusions.
from jaxops.ops._gemm import (  # noqa: F401
    after_attention,
    dense_gelu,
    ending,
    feed_forward,
    gated,
    heads,
    rms_endings,
    rotary,
    sparse_head,
)
