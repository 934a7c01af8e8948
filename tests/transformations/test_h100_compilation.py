"""What the XLA:GPU compiler makes of the kernels' calls, for one H100 and for four."""

import math

import h100
import jax
import numpy as np
import pytest
import toy_op
from checks import needs_kernels
from oracle_checks import floats
from placement import (
    AUTO,
    Layout,
    auto_and_explicit,
    collectives,
    cut_unevenly,
    each_part,
    every_layout,
)
from spec_cases import ALL_CASES, TOY, every_kernel_and_the_toy, for_each

import jaxops

pytestmark = needs_kernels


def kernel_gradients(case):
    """The inputs for which the backward handler writes a buffer."""
    written = case.spec.backward.gradients.values() if case.spec.backward else ()
    return [name for name in case.names if name in written]


def both_directions(case, op):
    """Runs both handlers and nothing else, with the outputs standing in for their cotangents."""

    def function(inputs):
        if not case.spec.backward:
            return op(inputs)
        moved = {name: inputs[name] for name in kernel_gradients(case)}
        outputs, pull_back = jax.vjp(lambda moved: floats(op(inputs | moved)), moved)
        return outputs, pull_back(outputs)

    return function


def compiled(function, types, mesh, specs, **options):
    placed = each_part(lambda t, s: t.update(sharding=jax.NamedSharding(mesh, s)), types, specs)
    return jax.jit(function, **options).lower(placed).compile().as_text()


def shard_counts(mesh, axes):
    return {dim: math.prod(mesh.shape[a] for a in jax.tree.leaves(axes[dim])) for dim in axes}


def tensor_buffers(case, hlo):
    """Each buffer of an input, an output or a derivative, with the name of its tensor."""
    calls = h100.kernel_calls(hlo)
    directions = ["forward", "backward"] if case.spec.backward else ["forward"]
    assert {key: len(found) for key, found in calls.items()} == dict.fromkeys(directions, 1)
    for [buffers] in calls.values():
        for name, buffer in buffers.items():
            tensor = name.removeprefix("d_").partition("[")[0]
            if tensor in (*case.names, *case.outputs):
                yield tensor, buffer


def assert_buffers(case, hlo, shards, spare_devices=1):
    """Checks shapes and layouts. `spare_devices` is how many the compiler was free to place."""
    batch = case.sizes(case.outputs[0])
    for name, buffer in tensor_buffers(case, hlo):
        sizes = case.sizes(name)
        shown = [*case.batch_dims, *(dim for dim in sizes if dim not in case.batch_dims)]
        copies = [axis for axis, dim in enumerate(shown) if dim not in sizes]
        assert buffer.memory_order == (*copies, *map(shown.index, sizes)), name
        for dim, size in zip(shown, buffer.shape, strict=True):
            if dim in sizes:
                assert size == sizes[dim] // shards.get(dim, 1), (name, dim)
            else:
                assert size <= math.gcd(batch[dim] // shards.get(dim, 1), spare_devices), name


def assert_only_weight_gradients_are_reduced(case, hlo, shards):
    """Each once: a gradient that lacks a split dim is summed, and nothing else moves."""
    expected = sum(
        math.prod(size // shards.get(dim, 1) for dim, size in case.sizes(name).items())
        for name in kernel_gradients(case)
        if not shards.keys() <= case.sizes(name).keys()
    )
    assert set(collectives(hlo)) <= {"all-reduce"}
    assert h100.all_reduced_elements(hlo) == expected


@for_each([case for case in (*ALL_CASES, TOY) if case.spec.has_kernel])
def test_one_device_launches_nothing_but_the_handlers(case):
    mesh = jax.sharding.Mesh(np.array(h100.devices(1)), "a")
    hlo = compiled(
        both_directions(case, case.op()), case.types(), mesh, case.partition(case.names, {})
    )
    assert_buffers(case, hlo, {})
    # A gradient that is added up in place is float32, and is rounded afterwards.
    accumulated = case.spec.backward.accumulates if case.spec.backward else ()
    types = case.types()
    is_rounded = any(types[name].dtype.itemsize == 2 for name in accumulated if name in types)
    assert h100.instructions(hlo) - ({"fusion"} if is_rounded else set()) == {"custom-call"}


@every_kernel_and_the_toy
@every_layout
def test_each_shard_runs_the_handlers(case, layout):
    mesh, axes = layout.mesh(h100.devices(4)), layout.batch_axes(case)
    with layout.entered(mesh):
        function = both_directions(case, case.op())
        hlo = compiled(function, case.types(), mesh, case.partition(case.names, axes))
    shards = shard_counts(mesh, axes)
    assert_buffers(case, hlo, shards, math.prod(mesh.shape[axis] for axis in mesh.auto_axes))
    assert_only_weight_gradients_are_reduced(case, hlo, shards)


@every_kernel_and_the_toy
def test_shard_map_holds_one_copy_of_each_weight(case):
    layout = Layout((AUTO, AUTO), is_set=False)
    mesh, axes = layout.mesh(h100.devices(4)), layout.batch_axes(case)
    specs = case.partition(case.names, axes)
    out_specs = case.partition(case.outputs, axes)
    op = jax.shard_map(case.op(), mesh=mesh, in_specs=(specs,), out_specs=out_specs)
    hlo = compiled(both_directions(case, op), case.types(), mesh, specs)
    assert_buffers(case, hlo, shard_counts(mesh, axes))
    assert_only_weight_gradients_are_reduced(case, hlo, shard_counts(mesh, axes))


@every_kernel_and_the_toy
@auto_and_explicit
def test_vmap_over_a_sharded_axis_gathers_nothing(case, layout):
    mesh = layout.mesh(h100.devices(4))
    in_axes = {name: 0 if name in case.data else None for name in case.names}
    specs = {name: jax.P("a") if name in case.data else jax.P() for name in case.names}
    types = each_part(
        lambda t, axis: t if axis is None else t.update(shape=(64, *t.shape)), case.types(), in_axes
    )
    with layout.entered(mesh):
        hlo = compiled(both_directions(case, jax.vmap(case.op(), (in_axes,))), types, mesh, specs)
    for name, buffer in tensor_buffers(case, hlo):
        assert buffer.shape[0] == (1 if name in case.weights else 16), name
    assert set(collectives(hlo)) <= {"all-reduce"}


@every_kernel_and_the_toy
@pytest.mark.parametrize(("batch", "where"), [(3, "outputs"), (6, "inputs")])
def test_no_handler_is_given_padding(case, batch, where):
    case, mesh = case.resized(batch), Layout((AUTO,), is_set=False).mesh(h100.devices(4))
    function = both_directions(case, cut_unevenly(case, case.op(), mesh, where))
    specs, whole = case.partition(case.names, {}), jax.NamedSharding(mesh, jax.P())
    hlo = compiled(function, case.types(), mesh, specs, out_shardings=whole)
    rows = {buffer.shape[0] for name, buffer in tensor_buffers(case, hlo) if name in case.data}
    assert rows in ({3}, {batch})


@every_kernel_and_the_toy
def test_an_export_for_one_device_runs_whole_on_each_of_four(case):
    checks = [*jaxops.EXPORT_CHECKS, *toy_op.EXPORT_CHECKS]
    function = jax.jit(both_directions(case, case.op()))
    exported = jax.export.export(function, platforms=["cuda"], disabled_checks=checks)(case.types())
    layout = Layout((AUTO,), is_set=False)
    specs = case.partition(case.names, layout.batch_axes(case))
    hlo = compiled(exported.call, case.types(), layout.mesh(h100.devices(4)), specs)
    assert_buffers(case, hlo, {})
