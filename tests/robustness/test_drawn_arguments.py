"""Hypothesis draws arguments from the specs: valid ones for the oracles, and invalid ones.

`--cases=10000` raises the number of valid calls on each implementation. The summary says how many
ran on the kernels.
"""

import math
import re
from unittest import mock

import drawing
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from all_ops import SPECS, every_spec
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from jaxops.core import kernel
from jaxops.core.spec import ANY_DIMS

_CASES_IN_A_TEST = 25
_INVALID_CASES = 12
# The function makes this input, and takes no such argument.
_NOT_ARGUMENTS = {"seeds"}

# Arguments are refused while tracing, which needs no GPU.
either_path = pytest.mark.parametrize("path", [pytest.param("xla", marks=pytest.mark.full), "cuda"])


def pytest_generate_tests(metafunc):
    """Many small tests, each with its own seed, spread evenly over parallel workers."""
    if "seed" in metafunc.fixturenames:
        each = math.ceil(metafunc.config.getoption("cases") / len(SPECS))
        starts = range(0, each, _CASES_IN_A_TEST)
        metafunc.parametrize(
            ("seed", "spec", "count"),
            [
                pytest.param(
                    start, spec, min(_CASES_IN_A_TEST, each - start), id=f"{spec.name}-{start}"
                )
                for start in starts
                for spec in SPECS
            ],
        )


@st.composite
def trials(draw, spec, gradients=(False,), **options):
    def choose(_, options):
        return draw(st.sampled_from(options))

    try:
        return drawing.draw(spec, choose, gradients=choose("gradients", gradients), **options)
    except drawing.DeadEnd:
        hypothesis.reject()


def for_all(*strategies, count, seed=0):
    """Runs the decorated function at once. A failure is not shrunk, as each try would compile."""

    def run(function):
        settings = hypothesis.settings(
            max_examples=count,
            phases=[Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        hypothesis.seed(seed)(settings(hypothesis.given(*strategies)(function)))()

    return run


def test_valid_arguments(implementation, seed, spec, count, record_property):
    strategy = trials(spec, [False, False, False, True], for_kernels=implementation == "cuda")

    @for_all(strategy, count=count, seed=seed)
    def _(trial):
        with mock.patch.object(kernel, "partitioned_call", wraps=kernel.partitioned_call) as calls:
            trial.check(implementation)
        assert calls.called == (implementation == "cuda" and spec.has_kernel)
        record_property("drawn case", "the kernels" if calls.called else "the portable path")


@every_spec
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_empty_arrays(implementation, spec):
    @for_all(trials(spec, [True], for_kernels=implementation == "cuda", empty=True), count=2)
    def _(trial):
        trial.check(implementation)


def assert_refused(trial, path, errors, words):
    with pytest.raises(errors, match=f"^{trial.spec.name}: .*{words}"):
        jax.eval_shape(lambda: trial.call(path))


def arrays_of(trial):
    given = {name: x for name, x in trial.inputs.items() if name not in _NOT_ARGUMENTS}
    return [name for name in given if trial.spec.inputs[name].range is None]


def with_changed_array(trial, name, change):
    """Of a list, only the last part is changed."""
    given = trial.inputs[name]
    changed = [*given[:-1], change(given[-1])] if isinstance(given, list) else change(given)
    return trial.replace(name, changed)


def numbers_outside(bounds, kind):
    absurd = [float("nan"), float("inf"), -float("inf"), 10**400, -(10**400), "1", 1j]
    options = [st.sampled_from(absurd)]
    numbers = st.integers(-(2**70), 2**70) if kind == "int" else st.floats()
    if any(bound is not None for bound in vars(bounds).values()):
        options.append(numbers.filter(lambda x: x not in bounds))
    if kind == "int":
        options.append(st.floats())
    return st.one_of(options)


def bad_values(spec, name):
    if name in spec.inputs:
        tensor = spec.inputs[name]
        return numbers_outside(tensor.range, "int" if tensor.dtypes[0].text == "int32" else "float")
    attribute = spec.attributes[name]
    if attribute.type in ("int", "float"):
        return numbers_outside(attribute.range, attribute.type)
    values = {
        "flag": [2, -1, 0.5, "true", None, [True], 10**400],
        "dtype": ["int8", np.int32, bool, "half float", 16, np.complex64, [], 10**400],
    }
    return st.sampled_from(values[attribute.type])


@either_path
@pytest.mark.parametrize(
    ("spec", "name"),
    [
        pytest.param(spec, name, id=f"{spec.name}-{name}")
        for spec in SPECS
        for name in (*spec.attributes, *(n for n, t in spec.inputs.items() if t.range))
    ],
)
def test_a_value_out_of_range(path, spec, name):
    trial = drawing.reference(spec)
    is_dtype = name in spec.attributes and spec.attributes[name].type == "dtype"

    @for_all(bad_values(spec, name), count=_INVALID_CASES)
    def _(value):
        assert_refused(
            trial.replace(name, value), path, TypeError if is_dtype else ValueError, name
        )


@either_path
@every_spec
def test_a_wrong_dtype(path, spec):
    @for_all(trials(spec), st.data(), count=_INVALID_CASES)
    def _(trial, data):
        name = data.draw(st.sampled_from(arrays_of(trial)))
        takes_integers = spec.inputs[name].dtypes[0].text == "int32"
        dtypes = ["float32", "bfloat16"] if takes_integers else ["int32", "uint8", "bool"]
        dtype = jnp.dtype(data.draw(st.sampled_from([*dtypes, "complex64", "float8_e5m2", "U1"])))
        wrong = with_changed_array(trial, name, lambda x: np.zeros(x.shape, dtype))
        assert_refused(wrong, path, TypeError, f"{name}.* must .*{re.escape(str(dtype))}")


@either_path
@every_spec
def test_something_that_is_no_array(path, spec):
    @for_all(trials(spec), st.data(), count=_INVALID_CASES)
    def _(trial, data):
        name = data.draw(st.sampled_from(arrays_of(trial)))
        value = data.draw(st.sampled_from([1, 0.5, "x", {}, [[1.0]], range(3)]))
        assert_refused(trial.replace(name, value), path, TypeError, f"{name}.* must be .*array")


@either_path
@every_spec
def test_a_wrong_shape(path, spec):
    @for_all(trials(spec), st.data(), count=_INVALID_CASES)
    def _(trial, data):
        name = data.draw(st.sampled_from(arrays_of(trial)))
        own = [dim.text for dim in spec.inputs[name].shape]
        others = {dim.text for n in arrays_of(trial) if n != name for dim in spec.inputs[n].shape}
        last = jax.tree.leaves(trial.inputs[name])[-1].shape
        shapes = [] if ANY_DIMS in own and ANY_DIMS not in others else [(2, 2, *last)]
        # Counted from the end, where `...` does not move them.
        for axis, dim in enumerate(own[own.index(ANY_DIMS) + 1 if ANY_DIMS in own else 0 :][::-1]):
            if dim in others or not dim.isidentifier():
                shapes.append((*last[: -1 - axis], last[-1 - axis] + 2, *last[len(last) - axis :]))
        shape = data.draw(st.sampled_from(shapes or [()]))
        wrong = with_changed_array(trial, name, lambda x: np.zeros(shape, x.dtype))
        assert_refused(wrong, path, ValueError, r"must have .*, but got")


@either_path
@pytest.mark.parametrize(
    "spec", [spec for spec in SPECS if spec.constraints], ids=lambda spec: spec.name
)
def test_a_broken_constraint(path, spec):
    unchecked = st.one_of(
        trials(spec, lawful=False, for_kernels=False, empty=empty) for empty in (False, True)
    )

    @for_all(unchecked.filter(lambda trial: trial.broken), count=_INVALID_CASES // 3)
    def _(trial):
        error = TypeError if trial.broken.about == "dtypes" else ValueError
        words = ".*".join(map(re.escape, re.split(r"\{.*?\}", trial.broken.otherwise)))
        assert_refused(trial, path, error, words)
