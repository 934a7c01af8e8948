"""Every op under every transformation that needs one device, on both implementations."""

import jax
import numpy as np
import pytest
from mapping import looped, mapped, scanned, under_vmap
from oracle_checks import (
    assert_close,
    assert_gradient,
    assert_with_gradient,
    difference,
    floats,
    gradient_of,
    signs_like,
    with_gradient,
)
from spec_cases import (
    FIRST_CASES,
    TOY,
    every_case,
    every_differentiable_case,
    every_differentiable_op,
    every_op,
    every_op_with_weights,
    for_each,
)


@every_case
def test_eager(case, implementation):
    inputs = case.inputs()
    assert_close(case.op(implementation)(inputs), case.oracle(inputs), case.tolerance)


@every_op
def test_jit_with_constant_weights(case, implementation):
    inputs = case.inputs()
    op = jax.jit(lambda data: case.op(implementation)(inputs | data))
    outputs = op({name: inputs[name] for name in case.data})
    assert_close(outputs, case.oracle(inputs), case.tolerance)


@every_op
def test_vmap_of_everything_on_an_inner_axis(case, implementation):
    op, oracle, inputs = under_vmap(case, implementation, case.names, axis=1)
    assert_close(jax.jit(op)(inputs), oracle(inputs), case.tolerance)


@every_op_with_weights
def test_vmap_of_weights_alone(case, implementation):
    op, oracle, inputs = under_vmap(case, implementation, case.weights)
    assert_close(jax.jit(op)(inputs), oracle(inputs), case.tolerance)


@every_op
def test_vmap_of_each_input_alone(case, implementation):
    ops, oracles, inputs = zip(
        *(under_vmap(case, implementation, [name]) for name in case.names), strict=True
    )
    outputs = jax.jit(lambda inputs: [op(x) for op, x in zip(ops, inputs, strict=True)])(inputs)
    expected = [oracle(x) for oracle, x in zip(oracles, inputs, strict=True)]
    assert_close(outputs, expected, case.tolerance)


@every_op
def test_nested_vmap_over_different_inputs(case, implementation):
    levels = case.names[-1:], case.data[:1], case.weights[:1] or case.names
    op, oracle, inputs = under_vmap(case, implementation, *levels)
    assert_close(jax.jit(op)(inputs), oracle(inputs), case.tolerance)


@every_differentiable_case
def test_grad(case, implementation):
    inputs = case.inputs()
    gradient = jax.jit(gradient_of(case.op(implementation)))(inputs)
    assert_gradient(gradient, case.oracle, inputs, case.tolerance)


@every_differentiable_op
def test_grad_in_each_input_alone(case, implementation):
    inputs, op = case.inputs(), case.op(implementation)

    @jax.jit
    def one_by_one(inputs):
        return {name: gradient_of(op, [name])(inputs)[name] for name in floats(inputs)}

    assert_gradient(one_by_one(inputs), case.oracle, inputs, case.tolerance)


@for_each([c for c in FIRST_CASES if c.spec.backward and len(floats(c.oracle(c.inputs()))) > 1])
def test_grad_through_the_last_output_alone(case, implementation):
    def last_output(function):
        return lambda inputs: {"last": function(inputs)[case.outputs[-1]]}

    inputs = case.inputs()
    gradient = jax.jit(gradient_of(last_output(case.op(implementation))))(inputs)
    assert_gradient(gradient, last_output(case.oracle), inputs, case.tolerance)


def along(function, direction):
    def derivative(inputs):
        primals = {name: inputs[name] for name in direction}
        return jax.jvp(lambda moved: floats(function(inputs | moved)), [primals], [direction])[1]

    return derivative


@every_differentiable_op
def test_jvp(case, implementation):
    inputs = case.inputs()
    direction = signs_like(floats(inputs), seed=4)
    tangents = jax.jit(along(case.op(implementation), direction))(inputs)
    assert_close(tangents, difference(case.oracle, direction)(inputs), case.tolerance)


@every_differentiable_op
@pytest.mark.parametrize("order", ["forward over reverse", "reverse over reverse", "grad of jvp"])
def test_second_order(case, order):
    inputs, op = case.inputs(), case.op()
    direction = signs_like(floats(inputs), seed=4)

    def reverse_over_reverse(inputs):
        _, pull_back = jax.vjp(lambda moved: gradient_of(op)(inputs | moved), floats(inputs))
        return pull_back(direction)[0]

    hessian_times_direction = {
        "forward over reverse": along(gradient_of(op), direction),
        "reverse over reverse": reverse_over_reverse,
        "grad of jvp": gradient_of(along(op, direction)),
    }[order]
    product = jax.jit(hessian_times_direction)(inputs)
    assert_gradient(product, difference(case.oracle, direction), inputs, case.tolerance)


@every_differentiable_op
def test_grad_of_nested_vmap(case, implementation):
    levels = case.data[:1], case.weights[-1:] or case.names
    op, oracle, inputs = under_vmap(case, implementation, *levels)
    assert_gradient(jax.jit(gradient_of(op))(inputs), oracle, inputs, case.tolerance)


@every_differentiable_op
def test_vmap_of_grad(case, implementation):
    inputs, [in_axes] = mapped(case, case.data)
    gradients = jax.jit(jax.vmap(gradient_of(case.op(implementation)), (in_axes,)))(inputs)
    for index in range(2):
        entry, gradient = jax.tree.map(
            lambda x, i=index: x[i], ({name: inputs[name] for name in case.data}, gradients)
        )
        assert_gradient(gradient, case.oracle, inputs | entry, case.tolerance)


@for_each([TOY])
@pytest.mark.parametrize("inner", ["x", "mask", "table"])
@pytest.mark.parametrize("outer", ["x", "table", "offset"])
def test_handlers_find_groups_and_rows_where_core_promises(case, inner, outer):
    op, oracle, inputs = under_vmap(case, "cuda", [inner], [outer])
    with jax.default_device(jax.devices("cpu")[0]):
        results = jax.jit(with_gradient(case, op))(inputs)
    assert_with_gradient(case, results, oracle, inputs)


@every_op
def test_scan_over_layers(case, implementation):
    names = case.weights or case.data
    inputs, [in_axes] = mapped(case, names)
    outputs = jax.jit(scanned(case.op(implementation), names))(inputs)
    assert_close(outputs, looped(case.oracle, in_axes)(inputs), case.tolerance)


@every_differentiable_op
def test_grad_of_scan_of_checkpoint(case, implementation):
    inputs, [in_axes] = mapped(case, case.data)
    op = scanned(jax.checkpoint(case.op(implementation)), case.data)
    gradient = jax.jit(gradient_of(op))(inputs)
    assert_gradient(gradient, looped(case.oracle, in_axes), inputs, case.tolerance)


@every_case
def test_strict_promotion(case):
    inputs = case.inputs()
    op = case.op()
    expected = jax.tree.map(np.shape, case.oracle(inputs))
    if case.spec.backward:
        op, expected = gradient_of(op), jax.tree.map(np.shape, floats(inputs))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        traced = jax.jit(op).trace(inputs)
        lowered = traced.lower(lowering_platforms=("cpu", "cuda"))
    assert jax.tree.map(np.shape, lowered.out_info) == expected


INT8_CASES = [case for case in FIRST_CASES if not case.spec.backward] + [
    case.retyped({name: "int8"})
    for case in FIRST_CASES
    for name, dtypes in case.spec.types.items()
    if "int8" in dtypes
]


@for_each(INT8_CASES)
def test_an_int8_op_has_no_gradient(case):
    inputs = case.inputs()

    def total(moved):
        return case.op()(inputs | moved)[case.outputs[0]].astype("float32").sum()

    with pytest.raises(TypeError, match=f"{case.spec.name} has no derivative.*stop_gradient"):
        jax.grad(total)(floats(inputs))
