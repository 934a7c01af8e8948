"""Every op, public or internal."""

import jax
import pytest

from jaxops.core.op import OPS
from jaxops.ops._gemm.fusion import FUSIONS

# Fused GEMMs have kernels for Hopper alone.
_IS_OTHER_GPU = getattr(jax.devices()[0], "compute_capability", "9.0") != "9.0"
_LEFT_OUT = [fusion.op for fusion in FUSIONS if _IS_OTHER_GPU]
ALL_OPS = {name: op for name, op in OPS.items() if op not in _LEFT_OUT}
SPECS = [op.spec for op in ALL_OPS.values()]

every_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
