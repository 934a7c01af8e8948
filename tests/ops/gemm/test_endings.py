"""A projection with its residual and norm. A Hopper takes 128 rows at a time, in 66 places."""

from functools import partial

import gradient_oracles
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, check_last_of_many, exact_values, large, needs_kernels, sanitized

from jaxops.core.op import OPS
from jaxops.ops._gemm.ending import dense_skip_layer_norm as where_it_gains

pytestmark = pytest.mark.usefixtures("as_if_on_hopper")


def dense_skip_layer_norm(*, bias=None, eps=1e-12, return_sum=False, **arguments):
    """The one kernel, however few the rows."""
    results = OPS["dense_skip_layer_norm"](**arguments, bias=bias, eps=eps, return_sum=return_sum)
    return (results["out"], results["sum"]) if return_sum else results["out"]


def make_arguments(rows, depth, width, dtype="bfloat16", vectors="float32"):
    """The projection is exact in `dtype`."""
    rng = np.random.default_rng(0)
    rowwise = {
        "x": rng.integers(-1, 2, (*rows, depth)),
        "kernel": rng.integers(-1, 2, (depth, width)) / 16,
        "skip": exact_values(rng, (*rows, width)),
    }
    return {name: x.astype(jnp.dtype(dtype)) for name, x in rowwise.items()} | {
        name: exact_values(rng, width).astype(jnp.dtype(vectors))
        for name in ("gamma", "beta", "bias")
    }


def check(function, arguments, implementation):
    results = jax.device_get(function(**arguments, implementation=implementation))
    jax.tree.map(assert_close, results, oracles.dense_skip_layer_norm(**arguments))
    return results


@pytest.mark.parametrize("options", [{}, {"bias": None, "eps": 0.5, "return_sum": True}], ids=len)
@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype", "vectors"),
    [
        sanitized((1,), 8, 384, "bfloat16", "bfloat16"),
        sanitized((3, 43), 456, 384, "float16", "float32"),
        sanitized((321,), 264, 768, "bfloat16", "float32"),
        sanitized((8465,), 8, 768, "float16", "float16"),
        sanitized((3, 43), 328, 1024, "bfloat16", "float32"),
        sanitized((8465,), 8, 1024, "float16", "float16"),
        ((130,), 4096, 1024, "float16", "float32"),
        ((3, 6000), 136, 1024, "bfloat16", "bfloat16"),
        ((130,), 3072, 768, "bfloat16", "bfloat16"),
        ((35001,), 40, 384, "float16", "float16"),
        ((3, 6000), 136, 768, "bfloat16", "bfloat16"),
        ((0,), 16, 384, "bfloat16", "float32"),
    ],
    ids=str,
)
def test_dense_and_norm(hopper_implementation, rows, depth, width, dtype, vectors, options):
    arguments = make_arguments(rows, depth, width, dtype, vectors) | options
    check(dense_skip_layer_norm, arguments, hopper_implementation)


@pytest.mark.parametrize("width", [384, 768, 1024])
def test_hard_rows(hopper_implementation, width):
    arguments = make_arguments((40,), 8, width, "float16") | {"bias": None}
    skip = arguments["skip"]
    arguments["x"][:2], skip[0], skip[1] = 0, 0, 1234
    skip[2] += 1000
    skip[3, 0] = skip[4, width // 2] = skip[5, -1] = 30000
    skip[6, : width // 2] += 500
    skip[7, 3] = skip[8, -3] = np.nan
    arguments["x"][9], skip[9, : width // 4] = 0, 7
    skip[10, width // 2 : -width // 4] -= 500
    out = check(dense_skip_layer_norm, arguments, hopper_implementation)
    np.testing.assert_array_equal(out[:2], [arguments["beta"]] * 2)


@pytest.mark.parametrize("return_sum", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(8192, 384), (300, 384), (8192, 1024), (8192, 40)])
def test_results_whichever_way_is_chosen(implementation, rows, width, return_sum):
    arguments = make_arguments((rows,), 16, width) | {"eps": 1e-5, "return_sum": return_sum}
    check(where_it_gains, arguments, implementation)


@needs_kernels
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="counts on 132 multiprocessors")
@pytest.mark.parametrize(("rows", "is_fused"), [(7168, False), (8192, True)])
def test_the_widest_rows_need_fuller_waves(rows, is_fused):
    traced = jax.jit(partial(where_it_gains, eps=1e-5)).trace(**make_arguments((rows,), 16, 1024))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("dense_skip_layer_norm_forward" in program) == is_fused


def test_gradients():
    arguments = make_arguments((2, 5), 16, 384, "float16")
    cotangent = exact_values(np.random.default_rng(1), (2, 5, 384))
    pull_back = jax.vjp(lambda named: where_it_gains(**named, eps=1e-12), arguments)[1]
    [gradients] = pull_back(cotangent.astype("float16"))
    x, kernel = (oracles.as_float64(arguments.pop(name)) for name in ("x", "kernel"))
    expected = gradient_oracles.skip_layer_norm([cotangent], x=x @ kernel, **arguments)
    expected["kernel"] = np.tensordot(x, expected["x"], [(0, 1), (0, 1)])
    expected["x"] = expected["x"] @ kernel.T
    for name, gradient in gradients.items():
        wanted = expected[name]
        np.testing.assert_allclose(gradient, wanted, 0, 1e-3 * np.abs(wanted).max(), err_msg=name)


@large
def test_offsets_past_2_to_the_31(hopper_implementation):
    arguments, axes = make_arguments((3,), 8, 768), {"x": 0, "skip": 0}
    check_last_of_many(
        dense_skip_layer_norm,
        arguments,
        hopper_implementation,
        count=2796205,
        axes=axes,
        result_axes=0,
    )
