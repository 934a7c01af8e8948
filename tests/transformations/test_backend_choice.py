"""Which path an op takes when it is lowered for CUDA. None of this needs a GPU."""

import re
import types
import warnings

import jax
import numpy as np
import pytest
from checks import needs_kernels
from mapping import under_vmap
from oracle_checks import floats, gradient_of, with_gradient
from placement import AUTO, Layout, place
from spec_cases import (
    FIRST_CASES,
    KERNEL_CASES,
    every_case,
    every_differentiable_op,
    every_op,
    for_each,
)

import jaxops
from jaxops.core import backend
from jaxops.core.expression import Expression
from jaxops.core.spec import Constraint

every_backward_kernel = for_each([case for case in KERNEL_CASES if case.spec.backward])


def handlers(function, inputs):
    """The handlers that `function` calls on an NVIDIA GPU."""
    text = jax.jit(function).trace(inputs).lower(lowering_platforms=("cuda",)).as_text()
    release = jaxops.__version__.replace(".", "_")
    return sorted(re.findall(rf"custom_call @jaxops_(\w+)_v{release}\(", text))


def handlers_of(case):
    directions = ["backward", "forward"] if case.spec.backward else ["forward"]
    return [f"{case.spec.name}_{direction}" for direction in directions if case.spec.has_kernel]


@needs_kernels
@every_case
@pytest.mark.parametrize("choice", [None, "cuda"], ids=["default", "kernel"])
def test_each_direction_is_one_call(case, choice):
    assert handlers(with_gradient(case, case.op(choice)), case.inputs()) == handlers_of(case)


@needs_kernels
@every_op
def test_nested_vmap_is_one_call(case):
    op, _, inputs = under_vmap(case, None, case.data[:1], case.names[-1:], case.names)
    assert handlers(with_gradient(case, op), inputs) == handlers_of(case)


@every_op
@pytest.mark.filterwarnings("error")
def test_xla_calls_no_handler_and_does_not_warn(case):
    assert handlers(with_gradient(case, case.op("xla")), case.inputs()) == []


@for_each([case for case in FIRST_CASES if not case.spec.has_kernel])
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("choice", [None, "cuda"], ids=["default", "kernel"])
def test_an_op_without_a_kernel_needs_no_extension_and_does_not_warn(case, choice, monkeypatch):
    monkeypatch.setattr(backend, "extension", None)
    assert handlers(with_gradient(case, case.op(choice)), case.inputs()) == []


@needs_kernels
@every_differentiable_op
def test_forward_mode_is_portable(case):
    def tangents(inputs):
        moved = floats(inputs)
        return jax.jvp(lambda moved: floats(case.op()(inputs | moved)), [moved], [moved])[1]

    assert f"{case.spec.name}_backward" not in handlers(tangents, case.inputs())


@needs_kernels
@every_backward_kernel
def test_checkpoint_keeps_the_backward_handler(case):
    gradient = gradient_of(jax.checkpoint(case.op()))
    assert f"{case.spec.name}_backward" in handlers(gradient, case.inputs())


@needs_kernels
@every_op
def test_asking_for_the_kernel_on_a_cpu_is_an_error(case):
    traced = jax.jit(case.op("cuda")).trace(case.inputs())
    with pytest.raises(RuntimeError, match=f"{case.spec.name}: .* needs an NVIDIA GPU.* for cpu"):
        traced.lower(lowering_platforms=("cpu",))


@pytest.fixture
def fresh_caches():
    """Traces remember that they found no obstacle, and warnings that they were given."""
    jax.clear_caches()
    backend.warn_once.cache_clear()
    yield
    jax.clear_caches()


def assert_obstacle(case, inputs, error, reason):
    """The default warns once and takes the portable path, and "cuda" raises."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert handlers(with_gradient(case, case.op()), inputs) == []
    [warning] = caught
    assert warning.category is RuntimeWarning
    assert re.match(f'{case.spec.name} .*{reason}.*implementation="xla"', str(warning.message))
    with pytest.raises(error, match=f'{case.spec.name}: implementation="cuda" .*{reason}'):
        handlers(case.op("cuda"), inputs)


@every_backward_kernel
@pytest.mark.usefixtures("fresh_caches")
def test_float64_is_an_obstacle(case):
    inputs = case.inputs()
    wide = {name: x for name, x in floats(inputs).items() if case.dims(name)}
    with jax.enable_x64():
        inputs |= jax.tree.map(lambda x: x.astype(np.float64), wide)
        assert_obstacle(case, inputs, TypeError, "float64")


@for_each(FIRST_CASES[:1])
@pytest.mark.usefixtures("fresh_caches")
def test_a_kernel_limit_is_an_obstacle(case, monkeypatch):
    limit = Constraint(Expression("1 < 0"), "the kernel has a limit.")
    monkeypatch.setitem(vars(case.spec), "kernel_limits", (limit,))
    assert_obstacle(case, case.inputs(), ValueError, "the kernel has a limit")


@needs_kernels
@for_each(FIRST_CASES[:1])
@pytest.mark.usefixtures("fresh_caches")
@pytest.mark.parametrize(
    ("capability", "driver", "reason"),
    [("7.5", 13000, "the Tesla T4 has 7.5"), ("8.6", 12080, "this one is for CUDA 12")],
)
def test_an_old_card_or_driver_is_an_obstacle(case, monkeypatch, capability, driver, reason):
    good = types.SimpleNamespace(compute_capability="9.0", device_kind="H100")
    gpu = types.SimpleNamespace(compute_capability=capability, device_kind="Tesla T4")
    monkeypatch.setattr(backend, "nvidia_gpus", lambda: [good, gpu])
    monkeypatch.setattr(backend.extension, "driver_version", lambda: driver)
    assert_obstacle(case, case.inputs(), RuntimeError, reason)


@for_each(FIRST_CASES[:1])
@pytest.mark.usefixtures("fresh_caches")
def test_a_missing_extension_is_an_obstacle(case, monkeypatch):
    monkeypatch.setattr(backend, "extension", None)
    assert_obstacle(case, case.inputs(), RuntimeError, "has no compiled kernels")


@needs_kernels
@for_each(FIRST_CASES[:1])
@pytest.mark.usefixtures("fresh_caches")
def test_sharding_without_shardy_is_an_obstacle(case):
    mesh = Layout((AUTO,), is_set=False).mesh()
    inputs = place(case.inputs(), mesh, case.partition(case.names, {}))
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert_obstacle(case, inputs, RuntimeError, "only Shardy")
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
