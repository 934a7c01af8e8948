"""Abstract evaluation: the batch dims of one call, and the type of each of its results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxops.core.call import Call, Slot
from jaxops.core.scope import Argument, Scope, dims_of
from jaxops.core.spec import ANY_DIMS, Tensor

# For each axis of an array, which of the call's batch dims it is, or None if kernels need it whole.
Labels = tuple[int | None, ...]


class Frame:
    """A call with its operands' types.

    Its batch dims are numbered in this order: groups, rows, then the spec's own.
    """

    def __init__(self, call: Call, types: Sequence[ShapedArray]):
        self.call = call
        self.types = dict(zip(call.operands, types, strict=True))
        self.scope = Scope(call.spec, map(self._argument, call.inputs), call.options.attributes)
        self._data = next(t for slot, t in self.types.items() if not call.is_weight(slot))
        self.batch_shape = list(self._data.shape[: call.group_dims + call.row_dims])
        self._spec_labels: dict[str, range] = {}
        for name in call.spec.batch:
            start, unit = len(self.batch_shape), call.spec.split_by.get(name, name)
            self.batch_shape += self.scope[name] if name == ANY_DIMS else [self.scope[unit]]
            self._spec_labels[name] = self._spec_labels[unit] = range(start, len(self.batch_shape))
        self.operand_labels = [
            self.labels(call.tensor(slot), slot.part, call.mapped_dims(slot, t.ndim))
            for slot, t in self.types.items()
        ]
        self.mesh, self.batch_axes = explicit_sharding(types, self.operand_labels)

    def labels(self, tensor: Tensor, part: int | None, mapped_dims: int | None = None) -> Labels:
        """By default, for a result: it has every dim from `vmap` that its kind can have."""
        if mapped_dims is None:
            is_weight = self.call.spec.is_weight(tensor)
            mapped_dims = self.call.group_dims + (0 if is_weight else self.call.row_dims)
        own = (self._spec_labels.get(dim.text, [None]) for dim in dims_of(tensor, part))
        return (*range(mapped_dims), *(label for labels in own for label in labels))

    def shape(self, tensor: Tensor, part: int | None = None) -> tuple[Any, ...]:
        own = self.scope.shape(dims_of(tensor, part))
        return (*self.batch_shape[: len(self.labels(tensor, part)) - len(own)], *own)

    def result_type(self, slot: Slot) -> ShapedArray:
        tensor = self.call.tensor(slot)
        is_gradient = slot.tensor in self.call.spec.inputs
        dtype = self.types[slot.primal].dtype if is_gradient else tensor.dtypes[0](self.scope)
        return self._data.update(
            shape=self.shape(tensor, slot.part),
            dtype=jnp.dtype(dtype),
            weak_type=False,
            sharding=sharding_for(self.mesh, self.batch_axes, self.labels(tensor, slot.part)),
        )

    @property
    def result_types(self) -> list[ShapedArray]:
        return [self.result_type(slot) for slot in self.call.results]

    def _argument(self, slot: Slot) -> Argument:
        operand = self.types[slot]
        shape = operand.shape[self.call.mapped_dims(slot, operand.ndim) :]
        return Argument(slot.tensor, slot.part, shape, operand.dtype.name)


def explicit_sharding(
    types: Sequence[ShapedArray], labels: Sequence[Labels]
) -> tuple[jax.sharding.AbstractMesh, dict[int, tuple[str, ...]]]:
    """The operands' mesh, and its Explicit axes by batch dim. An axis goes to its first claim."""
    meshes = [t.sharding.mesh for t in types]
    batch_axes: dict[int, tuple[str, ...]] = {}
    for operand, operand_labels in zip(types, labels, strict=True):
        for label, entry in zip(operand_labels, operand.sharding.spec, strict=True):
            axes = (entry,) if isinstance(entry, str) else entry or ()
            taken = {axis for claimed in batch_axes.values() for axis in claimed}
            if label is not None and axes and taken.isdisjoint(axes):
                batch_axes.setdefault(label, axes)
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0]), batch_axes


def sharding_for(
    mesh: jax.sharding.AbstractMesh, batch_axes: dict[int, tuple[str, ...]], labels: Labels
) -> jax.NamedSharding:
    entries = (None if label is None else batch_axes.get(label) for label in labels)
    return jax.NamedSharding(mesh, jax.P(*entries))
