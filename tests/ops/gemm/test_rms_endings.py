"""The projections that take in an RMSNorm, at shapes that cross the edges of their tiles."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import sanitized
from test_epilogues import DTYPES, assert_rounded_twice, normal

from jaxops.core.op import OPS
from jaxops.ops._gemm.rms_endings import dense_deferred_norm


def operands(rows, depth, width, dtype):
    skip = normal((*rows, width), dtype)
    skip.reshape(-1, width)[1::7, -1] = 30000
    return {
        "x": normal((*rows, depth), dtype),
        "kernel": normal((depth, width), dtype, depth**-0.5),
        "skip": skip,
        "gamma": normal((width,), dtype),
    }


@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [sanitized((3, 43), 40, 72), sanitized((1,), 136, 264), ((5, 3499), 200, 576)],
)
def test_deferred_norm(hopper_implementation, rows, depth, width):
    arrays = operands(rows, depth, width, "bfloat16")
    results = OPS["dense_deferred_norm"](**arrays, implementation=hopper_implementation)
    out, total, squares = oracles.dense_deferred_norm(**arrays)
    np.testing.assert_allclose(oracles.as_float64(results["out"]), out, 2**-8, 1e-5)
    np.testing.assert_allclose(oracles.as_float64(results["sum"]), total, 2**-8, 1e-5)
    np.testing.assert_allclose(results["squares"], squares, 1e-4)


@DTYPES
@pytest.mark.parametrize("rows", [300, 9000])
def test_its_values_times_its_scales_are_the_norm(implementation, dtype, rows):
    arrays = operands((rows,), 64, 200, dtype)
    arrays["gamma"][-1] = 9  # With the residual's outlier, that is beyond float16.
    run = jax.jit(partial(dense_deferred_norm, eps=0.1, implementation=implementation))
    normed, total = run(**arrays)
    _, exact, _ = oracles.dense_deferred_norm(**arrays)
    assert_rounded_twice(total, exact)
    assert_rounded_twice(normed.multiplied(), oracles.rms_norm(exact, arrays["gamma"], eps=0.1))


@DTYPES
@pytest.mark.parametrize("has_wide_gammas", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth"), [sanitized((3, 43), 40), sanitized((1,), 264), ((5, 3499), 136)]
)
def test_sandwich_norm(hopper_implementation, dtype, has_wide_gammas, rows, depth):
    arrays = operands(rows, depth, 768, dtype)
    arrays["x"].reshape(-1, depth)[2::7] = 0
    gammas = normal((2, 768), "float32" if has_wide_gammas else dtype)
    arrays |= {"inner_gamma": gammas[0], "gamma": gammas[1], "eps": 0.01}
    results = OPS["dense_sandwich_norm"](**arrays, implementation=hopper_implementation)
    for name, expected in zip(("out", "sum"), oracles.dense_sandwich_norm(**arrays), strict=True):
        found = oracles.as_float64(results[name])
        np.testing.assert_allclose(found, expected, float(jnp.finfo(dtype).eps), 2e-5)
