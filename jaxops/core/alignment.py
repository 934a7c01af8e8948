"""Makes a primitive's operands agree on sharding and on `shard_map`'s varying axes."""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive

from jaxops.core.call import Call
from jaxops.core.frame import Frame, sharding_for


def bind_aligned(
    primitive: Primitive, call: Call, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """Binds after gathering the dims that kernels need whole, and splitting batch dims alike."""
    frame = Frame(call, [jax.typeof(x) for x in operands])
    aligned = []
    for x, labels in zip(vary_alike(operands), frame.operand_labels, strict=True):
        if frame.mesh.explicit_axes:
            sharding = sharding_for(frame.mesh, frame.batch_axes, labels)
            if jax.typeof(x).sharding != sharding:
                x = jax.reshard(x, sharding)
        aligned.append(x)
    return primitive.bind(*aligned, call=call)


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The transpose of these casts is the sum that a replicated weight's gradient needs."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - axes)) for axes in own]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(arrays, missing, strict=True)
    ]


def without_explicit_axes(
    function: Callable[..., list[jax.Array]], frame: Frame
) -> Callable[..., list[jax.Array]]:
    """Leaves the shardings inside `function` to the compiler, and fixes those of its results."""
    if not frame.mesh.explicit_axes:
        return function

    def wrapped(*operands: jax.Array) -> list[jax.Array]:
        shardings = [result.sharding for result in frame.result_types]
        with jax.sharding.use_abstract_mesh(frame.mesh):
            axes = frame.mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*operands)

    return wrapped
