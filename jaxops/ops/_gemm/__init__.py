"""The fused GEMMs, and when each stands in for its steps."""
