"""Every op, public or not."""

import importlib
import pkgutil

import jax
import pytest

import jaxops
from jaxops.core.op import Op


def _find_ops():
    for module in pkgutil.iter_modules(jaxops.ops.__path__, "jaxops.ops."):
        members = vars(importlib.import_module(module.name)).values()
        yield from (member for member in members if isinstance(member, Op))


# Private ops have kernels for Hopper alone.
_IS_OTHER_GPU = getattr(jax.devices()[0], "compute_capability", "9.0") != "9.0"
ALL_OPS = {
    op.spec.name: op for op in _find_ops() if op.spec.name in jaxops.__all__ or not _IS_OTHER_GPU
}
SPECS = [op.spec for op in ALL_OPS.values()]

every_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
