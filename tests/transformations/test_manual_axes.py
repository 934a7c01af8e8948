"""Every op under `shard_map` and `pmap`: on four host devices, and on the GPUs for the kernels."""

import jax
import numpy as np
import pytest
from mapping import looped, mapped, scanned
from oracle_checks import assert_with_gradient, with_gradient
from placement import AUTO, EXPLICIT, Layout, layouts, place
from spec_cases import TOY, every_op, for_each


@pytest.fixture
def devices(implementation):
    return jax.devices("cpu") if implementation == "xla" else jax.devices()[:4]


@every_op
def test_pmap_with_shared_weights(case, implementation, devices):
    inputs, [in_axes] = mapped(case, case.data, size=len(devices))
    op = jax.pmap(case.op(implementation), in_axes=(in_axes,), devices=devices)
    with jax.default_device(devices[0]):
        results = with_gradient(case, op)(inputs)
    assert_with_gradient(case, results, looped(case.oracle, in_axes), inputs)


@every_op
def test_scan_inside_shard_map(case, implementation, devices):
    """A carry's varying axes must survive the op, and weight gradients must be summed."""
    case = case.resized(2 * len(devices))
    mesh, axes = jax.sharding.Mesh(np.array(devices), "a"), {case.batch_dims[0]: "a"}
    specs = case.partition(case.names, axes)

    def twice(inputs):
        def step(carry, _):
            return case.op(implementation)(inputs), carry

        return jax.lax.scan(step, case.op(implementation)(inputs), length=2)[0]

    out_specs = case.partition(case.outputs, axes)
    op = jax.shard_map(twice, mesh=mesh, in_specs=(specs,), out_specs=out_specs, check_vma=True)
    inputs = case.inputs()
    results = jax.jit(with_gradient(case, op))(place(inputs, mesh, specs))
    assert_with_gradient(case, results, case.oracle, inputs)


@for_each([TOY])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["x", "table", "offset"])
def test_shard_map_where_only_one_input_varies(case, check_vma, name):
    mesh = Layout((AUTO,), is_set=False).mesh()
    inputs, [in_axes] = mapped(case, [name], size=4)
    specs = {other: jax.P("a") if other == name else jax.P() for other in inputs}
    op = jax.shard_map(
        scanned(case.op(), [name]),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=jax.P("a"),
        check_vma=check_vma,
    )
    results = jax.jit(with_gradient(case, op))(place(inputs, mesh, specs))
    assert_with_gradient(case, results, looped(case.oracle, in_axes), inputs)


@for_each([TOY])
@layouts(Layout((AUTO, AUTO), is_set=True), Layout((EXPLICIT, EXPLICIT), is_set=True))
@pytest.mark.parametrize("manual", ["a", "b", "ab"])
def test_shard_map_over_some_mesh_axes(case, layout, manual):
    mesh, axes = layout.mesh(), layout.batch_axes(case)
    manual_axes = {dim: axis for dim, axis in axes.items() if axis in manual}
    op = jax.shard_map(
        case.op(),
        in_specs=(case.partition(case.names, manual_axes),),
        out_specs=case.partition(case.outputs, manual_axes),
        axis_names=set(manual),
    )
    inputs = case.inputs()
    with jax.set_mesh(mesh):
        placed = place(inputs, mesh, case.partition(case.names, axes))
        results = jax.jit(with_gradient(case, op))(placed)
    assert_with_gradient(case, results, case.oracle, inputs)
