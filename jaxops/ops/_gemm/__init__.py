"""The fused GEMMs, and when each stands in for its steps."""

# Importing a module registers its op and its fusions.
from jaxops.ops._gemm import dense_gelu, ending, feed_forward, gated_gelu, rotary, sparse_head  # noqa: F401
