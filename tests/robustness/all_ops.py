"""Every op, public or internal."""

import jax
import pytest

from jaxops.core.op import OPS
from jaxops.ops._gemm.fusion import FUSIONS, is_on_hopper

_FOR_HOPPER = [fusion.op for fusion in FUSIONS] + [op for n, op in OPS.items() if "fp8" in n]
_FOR_HOPPER += [OPS["layer_stack"]]
_LEFT_OUT = _FOR_HOPPER if jax.default_backend() == "gpu" and not is_on_hopper() else []
ALL_OPS = {name: op for name, op in OPS.items() if op not in _LEFT_OUT}
# Through several layers, drawn weights would magnify rounding past any bound. It has a trial
# of its own.
STACK_SPECS = [op.spec for name, op in ALL_OPS.items() if name == "layer_stack"]
SPECS = [op.spec for op in ALL_OPS.values() if op.spec not in STACK_SPECS]
KERNEL_SPECS = [spec for spec in SPECS if spec.has_kernel]

every_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
every_kernel = pytest.mark.parametrize("spec", KERNEL_SPECS, ids=lambda spec: spec.name)
