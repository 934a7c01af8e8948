"""A layer after its attention. A warpgroup takes 64 rows, a block 128, and a cluster 256."""

import h100
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import exact_values, large, needs_kernels, sanitized
from jax.sharding import AxisType

from jaxops.core.op import OPS
from jaxops.ops._gemm.after_attention import Output, dense_after_attention

pytestmark = pytest.mark.usefixtures("as_if_on_hopper")
WIDTH = 384
# Rows repeat after this many, which keeps the oracle quick.
PERIOD = 331


def one_kernel(**arguments):
    """However few the rows."""
    results = OPS["dense_after_attention"](**{"eps": 1e-12} | arguments)
    return [results[name] for name in ("out", "next_out") if name in results]


def where_it_gains(x, skip, implementation=None, eps=1e-12, **named):
    def weights(prefix):
        return tuple(named[prefix + name] for name in Output._fields if prefix + name in named)

    layer = Output(*weights("")), weights("up_"), Output(*weights("down_")), weights("next_")
    results = dense_after_attention(x, skip, *layer, eps=eps, implementation=implementation)
    return jax.tree.leaves(results)


def make_arguments(depth, wide, following, dtype="float16", vectors="float32"):
    rng = np.random.default_rng(0)
    kernels = {"": (depth, WIDTH), "up_": (WIDTH, wide), "down_": (wide, WIDTH)}
    kernels |= {"next_": (WIDTH, following)} if following else {}
    arrays = {"x": exact_values(rng, (PERIOD, depth)), "skip": exact_values(rng, (PERIOD, WIDTH))}
    for prefix, shape in kernels.items():
        arrays[f"{prefix}kernel"] = exact_values(rng, shape) / np.sqrt(shape[0])
        arrays[f"{prefix}bias"] = exact_values(rng, shape[1])
    for name in ("gamma", "beta", "down_gamma", "down_beta"):
        arrays[name] = exact_values(rng, WIDTH)
    return {
        name: x.astype(jnp.dtype(vectors if x.ndim == 1 and name != "next_bias" else dtype))
        for name, x in arrays.items()
    }


def assert_rounded_from(actual, expected):
    """Three intermediate arrays are rounded too, so errors follow the largest element."""
    tolerance = 2 * float(jnp.finfo(actual.dtype).eps) * np.nanmax(np.abs(expected), initial=0)
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), 0, tolerance, strict=True)


def check(function, rows, arguments, implementation):
    order = np.arange(np.prod(rows)).reshape(rows) % PERIOD
    repeated = {name: arguments[name][order] for name in ("x", "skip")}
    results = jax.device_get(function(**arguments | repeated, implementation=implementation))
    expected = jax.tree.leaves(oracles.dense_after_attention(**arguments))
    for actual, wanted in zip(results, expected, strict=True):
        assert_rounded_from(actual, wanted[order])
    return results


@pytest.mark.parametrize(
    ("rows", "depth", "wide", "following", "dtype", "vectors"),
    [
        sanitized((1,), 8, 64, 0, "bfloat16", "bfloat16"),
        sanitized((3, 43), 136, 128, 64, "float16", "float32"),
        sanitized((321,), 384, 320, 832, "bfloat16", "float32"),
        sanitized((513,), 72, 192, 448, "float16", "float16"),
        sanitized((16913,), 64, 64, 0, "bfloat16", "float32"),
        ((256,), 384, 1536, 1152, "float16", "float16"),
        ((128, 128), 384, 1536, 1152, "bfloat16", "bfloat16"),
        ((35001,), 384, 1536, 0, "float16", "float32"),
        ((0,), 16, 64, 64, "bfloat16", "float32"),
    ],
    ids=str,
)
def test_values(hopper_implementation, rows, depth, wide, following, dtype, vectors):
    arguments = make_arguments(depth, wide, following, dtype, vectors)
    check(one_kernel, rows, arguments, hopper_implementation)


def test_eps(hopper_implementation):
    check(one_kernel, (40,), make_arguments(8, 64, 0) | {"eps": 0.5}, hopper_implementation)


def test_hard_rows(hopper_implementation):
    arguments = make_arguments(8, 64, 64)
    skip = arguments["skip"]
    arguments["bias"][:], arguments["x"][:2], skip[0], skip[1] = 0, 0, 0, 1234
    skip[2] += 1000
    skip[3, 0] = skip[4, -1] = 30000
    skip[5, 3] = arguments["x"][6, -1] = np.nan
    check(one_kernel, (40,), arguments, hopper_implementation)


@pytest.mark.parametrize("following", [0, 64])
@pytest.mark.parametrize("rows", [300, 14336])
def test_results_whichever_way_is_chosen(implementation, rows, following):
    check(where_it_gains, (rows,), make_arguments(WIDTH, 64, following), implementation)


def test_gradients():
    """Along one direction, against the oracle's central difference."""
    arguments, rng = make_arguments(16, 64, 64), np.random.default_rng(1)
    results, pull_back = jax.vjp(lambda named: where_it_gains(**named), arguments)
    cotangents = [exact_values(rng, result.shape) / 8 for result in results]
    [gradients] = pull_back([each.astype("float16") for each in cotangents])
    for name, gradient in gradients.items():
        direction = np.sign(oracles.as_float64(gradient))

        def loss(step, name=name, direction=direction):
            moved = {name: oracles.as_float64(arguments[name]) + step * direction}
            return sum(map(np.vdot, oracles.dense_after_attention(**arguments | moved), cotangents))

        slope = (loss(1e-6) - loss(-1e-6)) / 2e-6
        np.testing.assert_allclose(np.vdot(gradient, direction), slope, 2e-3, err_msg=name)


@needs_kernels
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_each_h100_takes_its_own_rows_in_one_kernel(axis_type):
    mesh = jax.sharding.Mesh(h100.devices(2), "data", (axis_type,))

    def placed(name, x):
        has_rows = name in ("x", "skip")
        sharding = jax.NamedSharding(mesh, jax.P("data") if has_rows else jax.P())
        shape = (64, 512, WIDTH) if has_rows else x.shape
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding)

    types = {name: placed(name, x) for name, x in make_arguments(WIDTH, 64, 64).items()}
    hlo = jax.jit(where_it_gains).lower(**types).compile().as_text()
    [buffers] = h100.kernel_calls(hlo)["forward"]
    assert buffers["next_out"].shape == (32, 512, 64)


@large
def test_offsets_past_2_to_the_31(hopper_implementation):
    arguments = make_arguments(8, 64, 1152)

    @jax.jit
    def last_period(arguments):
        repeated = {name: jnp.tile(arguments[name], (5700, 1)) for name in ("x", "skip")}
        results = one_kernel(**arguments | repeated, implementation=hopper_implementation)
        return [result[-PERIOD:] for result in jax.lax.optimization_barrier(results)]

    expected = oracles.dense_after_attention(**arguments)
    for actual, wanted in zip(last_period(arguments), expected, strict=True):
        assert_rounded_from(actual, wanted)
