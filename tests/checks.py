"""Runs an op and holds its results to the oracles."""

from pathlib import Path

import gradient_oracles
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

from jaxops.core import backend

GOLDENS = Path(__file__).resolve().parents[2] / "shared" / "goldens" / "tensorrt.npz"

# What float32 arithmetic may lose on values of about 1, in any order of summation.
FLOAT32_ERROR = 1e-5
_FLOAT64_ERROR = 1e-12
# An int8 result may be a step off only when float32 error carries it across a tie.
_SHARE_NEAR_TIES = 1e-3

needs_kernels = pytest.mark.skipif(not backend.extension, reason="jaxops was built without CUDA")


def options_of(path):
    """An op's, for "xla", "cuda-wgmma" or "cuda-mma". Without a GPU, the last two skip the test."""
    implementation, _, instruction = path.partition("-")
    if implementation == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    return {"implementation": implementation, "use_wgmma": instruction != "mma"}


def sanitized(*values):
    """A parametrised case that also runs under compute-sanitizer."""
    return pytest.param(*values, marks=pytest.mark.sanitize)


def large(test):
    """Marks a test whose arrays have more than 2^31 elements."""
    needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU's memory")
    return pytest.mark.large(needs_gpu(test))


def golden(case):
    """The inputs and outputs of one run of TensorRT's kernels, by name."""
    if not GOLDENS.exists():
        pytest.skip(f"TensorRT's outputs are not at {GOLDENS}")
    with np.load(GOLDENS) as archive:
        return {key.split("/")[1]: archive[key] for key in archive if key.startswith(f"{case}/")}


def assert_close(actual, expected, *, scale=1.0, name=""):
    """Allows float32 error on values of size `scale`, and one rounding to the dtype of `actual`."""
    error = _FLOAT64_ERROR if actual.dtype == np.float64 else FLOAT32_ERROR
    rounding = float(jnp.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(
        oracles.as_float64(actual),
        oracles.as_float64(expected),
        rtol=rounding + error / 10,
        atol=error * scale,
        err_msg=name,
        strict=True,
    )


def assert_within(actual, expected, tolerance):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(
        oracles.as_float64(actual), oracles.as_float64(expected), 0, tolerance, strict=True
    )


def assert_matches_oracle(op, arguments, results):
    _assert_results_match(op, results, getattr(oracles, op.__name__)(**arguments))


def _assert_results_match(op, results, expected):
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for actual, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(wanted.dtype, jnp.floating):
            assert_close(actual, wanted)
        else:
            assert_within(actual, wanted, op.spec.tolerances[wanted.dtype.name])
            assert (
                np.count_nonzero(np.asarray(actual) != wanted) <= 1 + _SHARE_NEAR_TIES * wanted.size
            )


def check_forward(op, arguments, implementation):
    """Calls the op eagerly, checks its results and returns them as NumPy arrays."""
    results = jax.device_get(op(**arguments, implementation=implementation))
    assert_matches_oracle(op, arguments, results)
    return results


def split_arrays(arguments):
    """The arguments that are arrays or lists of them, and the rest."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray | list)}
    return arrays, {name: x for name, x in arguments.items() if name not in arrays}


def is_float(value):
    """Of a list of parts, the first decides."""
    return jnp.issubdtype(jax.tree.leaves(value)[0].dtype, jnp.floating)


def exact_values(rng, shape):
    """Random values from -2 to 2 that every float type holds exactly."""
    return rng.integers(-128, 129, shape) / 64


def _cotangent(rng, result):
    """NaN where the result is, as a loss would make it."""
    return np.where(np.isnan(result), np.nan, exact_values(rng, np.shape(result)))


def check_gradients(op, arguments, implementation, *, wrt=None, through=None):
    """Checks the results and their gradients in one compilation, and returns the gradients.

    `wrt` names the inputs to differentiate, and `through` numbers the results that get a cotangent.
    Both default to all the float ones.
    """
    arrays, attributes = split_arrays(arguments)
    expected_results = getattr(oracles, op.__name__)(**arguments)
    leaves = jax.tree.leaves(expected_results)
    wrt = wrt or [name for name, array in arrays.items() if is_float(array)]
    through = through or [index for index, leaf in enumerate(leaves) if is_float(leaf)]
    rng = np.random.default_rng(1)
    cotangents = [_cotangent(rng, leaf) * (index in through) for index, leaf in enumerate(leaves)]

    @jax.jit
    def results_and_gradients(arrays, cotangents):
        def chosen_results(varied):
            results = op(**arrays | varied, **attributes, implementation=implementation)
            return [jax.tree.leaves(results)[index] for index in through], results

        varied = {name: arrays[name] for name in wrt}
        chosen, pull_back, results = jax.vjp(chosen_results, varied, has_aux=True)
        typed = [
            cotangents[index].astype(x.dtype) for index, x in zip(through, chosen, strict=True)
        ]
        return results, pull_back(typed)[0]

    results, gradients = jax.device_get(results_and_gradients(arrays, cotangents))
    _assert_results_match(op, results, expected_results)
    expected = getattr(gradient_oracles, op.__name__)(cotangents, **arguments)
    for name in wrt:
        parts = map(jax.tree.leaves, (arrays[name], gradients[name], expected[name]))
        for primal, actual, wanted in zip(*parts, strict=True):
            assert actual.dtype == primal.dtype, name
            # A gradient is a sum, whose error follows its terms even where they cancel.
            assert_close(actual, wanted, scale=np.abs(wanted).max(initial=1.0), name=f"d_{name}")
    return gradients


def check_last_of_many(op, arguments, implementation, *, count, axes, result_axes):
    """Repeats small inputs to `count` entries along `axes`, and checks the last entries.

    `axes` maps input names to their batch axes, and `result_axes` has one for each result.
    """
    arrays, attributes = split_arrays(arguments)
    (period,) = {jax.tree.leaves(arrays[name])[0].shape[axis] for name, axis in axes.items()}

    @jax.jit
    def last_period(arrays):
        entries = (jnp.arange(count) - count) % period
        repeated = {
            name: jax.tree.map(
                lambda x, axis=axis: x.take(entries, axis, mode="clip"), arrays[name]
            )
            for name, axis in axes.items()
        }
        # The barriers stop the compiler from computing only the entries that are read.
        repeated = jax.lax.optimization_barrier(repeated)
        results = op(**arrays | repeated, **attributes, implementation=implementation)
        return jax.tree.map(
            lambda result, axis: jax.lax.slice_in_dim(result, count - period, count, axis=axis),
            jax.lax.optimization_barrier(results),
            result_axes,
        )

    assert_matches_oracle(op, arguments, jax.device_get(last_period(arrays)))
