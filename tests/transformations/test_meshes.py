"""Every op under `jit` on Auto and Explicit meshes of four host devices."""

import jax
import pytest
from mapping import under_vmap
from oracle_checks import (
    assert_gradient,
    assert_with_gradient,
    difference,
    floats,
    gradient_of,
    signs_like,
    with_gradient,
)
from placement import (
    AUTO,
    Layout,
    auto_and_explicit,
    collectives,
    cut_unevenly,
    every_layout,
    layouts,
    place,
)
from spec_cases import TOY, every_op_and_the_toy, for_each


def run(case, op, oracle, inputs, layout, specs):
    """Checks the outputs and the gradient. Returns the outputs and the kinds of collectives."""
    mesh = layout.mesh()
    placed = place(inputs, mesh, specs)
    with layout.entered(mesh):
        compiled = jax.jit(with_gradient(case, op)).lower(placed).compile()
    results = compiled(placed)
    assert_with_gradient(case, results, oracle, inputs)
    return results[0], set(collectives(compiled.as_text()))


@every_op_and_the_toy
@every_layout
def test_batch_sharding_gathers_nothing(case, layout):
    axes = layout.batch_axes(case)
    specs = case.partition(case.names, axes)
    outputs, kinds = run(case, case.op(), case.oracle, case.inputs(), layout, specs)
    assert kinds <= {"all-reduce"}
    for name, spec in case.partition(outputs, axes).items():
        wanted = jax.NamedSharding(layout.mesh(), spec)
        assert outputs[name].sharding.is_equivalent_to(wanted, outputs[name].ndim)


@every_op_and_the_toy
@auto_and_explicit
@pytest.mark.parametrize("over", ["data", "one weight"])
def test_vmap_over_a_sharded_axis(case, layout, over):
    names = case.data if over == "data" else (case.weights or case.data)[:1]
    op, oracle, inputs = under_vmap(case, None, names, size=4)
    specs = {name: jax.P("a") if name in names else jax.P() for name in inputs}
    _, kinds = run(case, op, oracle, inputs, layout, specs)
    assert kinds <= {"all-reduce"}


@every_op_and_the_toy
@auto_and_explicit
def test_sharding_dims_that_kernels_need_whole(case, layout):
    """Data is split by batch where it can be, so weights compete with it for the one mesh axis."""
    inputs = case.inputs()

    def last_dim_that_divides(name):
        dims = [dim for dim, size in case.sizes(name).items() if size % 4 == 0]
        return case.partition([name], {dims[-1]: "a"} if dims else {})[name]

    specs = {name: last_dim_that_divides(name) for name in inputs}
    specs |= case.partition(case.data[1:2], layout.batch_axes(case))
    run(case, case.op(), case.oracle, inputs, layout, specs)


@for_each([TOY])
@auto_and_explicit
def test_second_order(case, layout):
    inputs = case.inputs()
    direction = signs_like(floats(inputs), seed=4)
    specs = case.partition(case.names, layout.batch_axes(case))

    def slope(moved, inputs):
        gradient = gradient_of(case.op())(inputs | moved)
        return sum((gradient[name] * direction[name]).sum() for name in direction)

    with layout.entered(mesh := layout.mesh()):
        placed = place(inputs, mesh, specs)
        product = jax.jit(jax.grad(slope))(floats(placed), placed)
    assert_gradient(product, difference(case.oracle, direction), inputs, case.tolerance)


@for_each([TOY])
@auto_and_explicit
def test_eager_call_with_one_sharded_input(case, layout):
    inputs, mesh, name = case.inputs(), layout.mesh(), case.data[-1]
    placed = place({name: inputs[name]}, mesh, case.partition([name], layout.batch_axes(case)))
    with layout.entered(mesh):
        results = with_gradient(case, case.op())(inputs | placed)
    assert_with_gradient(case, results, case.oracle, inputs)


@for_each([TOY])
@layouts(Layout((AUTO,), is_set=False), Layout((AUTO, AUTO), is_set=True))
@pytest.mark.parametrize("where", ["inputs", "outputs"])
@pytest.mark.parametrize("batch", [1, 2, 3, 6])
def test_a_batch_that_the_devices_do_not_divide(case, layout, where, batch):
    case = case.resized(batch)
    op = cut_unevenly(case, case.op(), layout.mesh(), where)
    run(case, op, case.oracle, case.inputs(), layout, case.partition(case.names, {}))


@for_each([TOY])
@pytest.mark.parametrize("batch", [3, 6, 7])
def test_a_slice_of_a_sharded_batch(case, batch):
    """The compiler keeps the slice on all four devices, padded, although nobody asked it to."""

    def of_slice(function):
        return lambda inputs: function(inputs | {name: inputs[name][:batch] for name in case.data})

    case, layout = case.resized(8), Layout((AUTO,), is_set=False)
    specs = case.partition(case.names, layout.batch_axes(case))
    run(case, of_slice(case.op()), of_slice(case.oracle), case.inputs(), layout, specs)


@for_each([TOY])
def test_uneven_batches_that_share_their_weights(case):
    """Both calls have two copies of each weight, and a batch of 2 may be cut into four shards."""
    case, layout = case.resized(8), Layout((AUTO,), is_set=False)

    def in_two_parts(function):
        def both(inputs):
            parts = {"head": slice(2), "tail": slice(2, None)}
            rows = {
                k: {name: inputs[name][part] for name in case.data} for k, part in parts.items()
            }
            return {k: function(inputs | data)["out"] for k, data in rows.items()}

        return both

    op = in_two_parts(cut_unevenly(case, case.op(), layout.mesh(), "inputs"))
    run(case, op, in_two_parts(case.oracle), case.inputs(), layout, case.partition(case.names, {}))
