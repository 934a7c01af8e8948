"""Ring attention as functions of whole arrays, which take the flash op's arguments."""

import math

import jax
import numpy as np
import pytest

import jaxops


def mesh_of(devices=None, axis_type=jax.sharding.AxisType.Auto, **sizes):
    devices, count = devices or jax.devices(), math.prod(sizes.values())
    if len(devices) < count:
        pytest.skip(f"needs {count} devices")
    grid = np.reshape(devices[:count], list(sizes.values()))
    return jax.sharding.Mesh(grid, tuple(sizes), axis_types=(axis_type,) * len(sizes))


def on_mesh(mesh, check_vma=True, **fixed):
    """Under `shard_map`, over the axis "sequence", and "data" if the mesh has it."""
    tokens = jax.P("data" if "data" in mesh.axis_names else None, "sequence")

    def attend(q, k, v, pos_q, pos_k, mask=None, dropout_key=None, **options):
        return jax.shard_map(
            _on_one_device(fixed | options),
            mesh=mesh,
            in_specs=(tokens, jax.P()),
            out_specs=tokens,
            check_vma=check_vma,
        )((q, k, v, mask), (pos_q, pos_k, dropout_key))

    return attend


def on_slices(mapper, count, **fixed):
    """Under `mapper`, which is `pmap` or `vmap`."""

    def cut(x):
        return x.reshape(len(x), count, -1, *x.shape[2:]).swapaxes(0, 1)

    def attend(q, k, v, pos_q, pos_k, mask=None, dropout_key=None, **options):
        mapped = mapper(_on_one_device(fixed | options), in_axes=(0, None), axis_name="sequence")
        slices = mapped(jax.tree.map(cut, (q, k, v, mask)), (pos_q, pos_k, dropout_key))
        return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), slices)

    return attend


def _on_one_device(options):
    def attend(sliced, whole):
        (q, k, v, mask), (pos_q, pos_k, key) = sliced, whole
        return jaxops.ring_disentangled_attention(
            q, k, v, pos_q, pos_k, axis_name="sequence", mask=mask, dropout_key=key, **options
        )

    return attend
