"""Ways to lay a case out over four devices, for tests that run it and tests that compile it."""

import contextlib
import dataclasses
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh of four devices: one axis `a`, or two, `a` and `b`."""

    axis_types: tuple[AxisType, ...]
    is_set: bool

    def mesh(self, devices=None):
        count = len(self.axis_types)
        grid = np.array(devices or jax.devices("cpu")).reshape((4,) if count == 1 else (2, 2))
        return jax.sharding.Mesh(grid, ("a", "b")[:count], axis_types=self.axis_types)

    def entered(self, mesh):
        return jax.set_mesh(mesh) if self.is_set else contextlib.nullcontext()

    def batch_axes(self, case):
        """The mesh axes by batch dim: one each, or all on the first if it is alone."""
        names = ("a", "b")[: len(self.axis_types)]
        if len(case.batch_dims) < len(names):
            return {case.batch_dims[0]: names}
        return dict(zip(case.batch_dims, names, strict=False))

    def __str__(self):
        return "x".join(t.name for t in self.axis_types) + ("-set" if self.is_set else "")


def layouts(*choices):
    return pytest.mark.parametrize("layout", choices, ids=str)


every_layout = layouts(
    Layout((AUTO,), is_set=False),
    Layout((AUTO, AUTO), is_set=True),
    Layout((EXPLICIT,), is_set=True),
    Layout((EXPLICIT, EXPLICIT), is_set=False),
    Layout((EXPLICIT, AUTO), is_set=True),
)
auto_and_explicit = layouts(Layout((AUTO,), is_set=False), Layout((EXPLICIT,), is_set=True))


def each_part(function, inputs, settings):
    """Applies `function(array, setting)` to each input or part, given a setting for each name."""
    return {
        name: jax.tree.map(lambda x, name=name: function(x, settings[name]), value)
        for name, value in inputs.items()
    }


def place(inputs, mesh, specs):
    return each_part(
        lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec)), inputs, specs
    )


def collectives(hlo):
    """The kind of each collective in a compiled module."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf" ({kinds})(?:-start)?\(", hlo)


def cut_unevenly(case, op, mesh, where):
    """The op with its first batch dim constrained to four shards, on its inputs or its outputs."""

    def constrain(arrays):
        specs = case.partition(arrays, {case.batch_dims[0]: mesh.axis_names})
        shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}
        return each_part(jax.lax.with_sharding_constraint, arrays, shardings)

    return lambda inputs: op(constrain(inputs)) if where == "inputs" else constrain(op(inputs))
