"""Tiles are 64 to 128 rows by 64 to 192 columns, and go through the depth 64 at a time."""

import gradient_oracles
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, check_forward, check_last_of_many, large, sanitized
from jax.sharding import AxisType
from op_arguments import dense_gelu as exact_arguments

from jaxops.ops._gemm.dense_gelu import dense_gelu
from jaxops.ops._gemm.fusion import is_on_hopper

pytestmark = pytest.mark.usefixtures("as_if_on_hopper")


@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype", "bias_dtype"),
    [
        sanitized((128,), 8, 8, "bfloat16", "bfloat16"),
        sanitized((3, 43), 1000, 200, "float16", "float32"),
        sanitized((321,), 72, 1608, "bfloat16", "float32"),
        sanitized((385,), 136, 3000, "float16", "float16"),
        sanitized((2177,), 392, 2696, "bfloat16", "bfloat16"),
        ((128,), 768, 3072, "bfloat16", "bfloat16"),
        ((70001,), 40, 24, "float16", "float32"),
        ((5,), 16, 24, "bfloat16", "float32"),
        ((130,), 12, 20, "bfloat16", "float32"),
        ((130,), 16, 24, "float32", "float32"),
        ((0,), 16, 24, "bfloat16", "float32"),
    ],
    ids=str,
)
def test_results(implementation, rows, depth, width, dtype, bias_dtype):
    arguments = exact_arguments(rows, depth, width, dtype, bias_dtype)
    check_forward(dense_gelu, arguments, implementation)


@pytest.mark.skipif(not is_on_hopper(), reason="needs a Hopper GPU")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_hopper_does_not_round_the_product(dtype):
    rng = np.random.default_rng(0)
    x, kernel, bias = (
        (scale * rng.standard_normal(shape)).astype(dtype)
        for scale, shape in [(1, (300, 256)), (1 / 16, (256, 520)), (1, 520)]
    )
    assert_close(dense_gelu(x, kernel, bias), oracles.dense_gelu(x, kernel, bias))


@pytest.mark.parametrize("wrt", [("x",), ("bias",), ("x", "kernel", "bias")], ids="-".join)
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint], ids=["jit", "remat"])
def test_derivatives(wrap, wrt):
    arguments = exact_arguments((2, 5), 16, 24, "float16")
    varied = {name: arguments[name] for name in wrt}

    @wrap
    def total(varied):
        return dense_gelu(**arguments | varied).sum(dtype="float32")

    expected = gradient_oracles.dense_gelu([np.ones((2, 5, 24))], **arguments)
    for name, gradient in jax.grad(total)(varied).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-2, err_msg=name)
    slope = jax.jvp(total, [varied], [varied])[1]
    wanted = sum(np.vdot(expected[name], varied[name]) for name in wrt)
    np.testing.assert_allclose(slope, wanted, atol=5e-2)


@pytest.mark.parametrize("name", ["x", "kernel", "bias"])
def test_vmap(name):
    arguments = exact_arguments((5,), 16, 24)
    values = [arguments[name], -arguments[name]]
    mapped = jax.vmap(lambda value: dense_gelu(**arguments | {name: value}), -1)
    expected = [oracles.dense_gelu(**arguments | {name: value}) for value in values]
    assert_close(mapped(np.stack(values, -1)), np.stack(expected))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
def test_a_split_batch(axis_type):
    arguments, is_manual = exact_arguments((4, 3), 16, 24, "float16"), axis_type == AxisType.Manual
    devices = np.array(jax.devices("cpu"))
    mesh = jax.sharding.Mesh(devices, "data", (AxisType.Auto if is_manual else axis_type,))
    specs = {"in_specs": (jax.P("data"), jax.P(), jax.P()), "out_specs": jax.P("data")}
    function = jax.shard_map(dense_gelu, **specs) if is_manual else dense_gelu
    with jax.set_mesh(mesh):
        arrays = jax.device_put(tuple(arguments.values()), specs["in_specs"])
        out = function(*arrays)
        d_kernel = jax.jit(jax.grad(lambda *xs: function(*xs).sum(), 1))(*arrays)
    assert_close(out, oracles.dense_gelu(**arguments))
    expected = gradient_oracles.dense_gelu([np.ones(out.shape)], **arguments)
    np.testing.assert_allclose(d_kernel, expected["kernel"], atol=1e-2)


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments = exact_arguments((3,), 8, 512, "float16")
    check_last_of_many(
        dense_gelu, arguments, implementation, count=4194305, axes={"x": 0}, result_axes=0
    )
