"""The gates, the heads' norms and the rotation, at shapes that cross the edges of their tiles."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import op_arguments
import oracles
import pytest
from checks import needs_kernels

from jaxops.ops._gemm.gated import dense_gated
from jaxops.ops._gemm.heads import dense_heads
from jaxops.ops._gemm.operands import Scaled
from jaxops.ops._gemm.rotary import dense_rotary, rotation_of

DTYPES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def normal(shape, dtype, scale=1.0):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * scale).astype(
        jnp.dtype(dtype)
    )


def assert_rounded_twice(actual, expected):
    error = oracles.as_float64(actual) - expected
    size = np.abs(expected).max(-1, keepdims=True)
    assert (np.abs(error) <= 2 * float(jnp.finfo(actual.dtype).eps) * size).all()


def scales_of(rows):
    """Powers of two, so that the steps round no more often with them than without."""
    return np.float32(2.0 ** np.random.default_rng(1).integers(-2, 3, rows))


def shapes(*rows):
    return [
        pytest.param(*row, marks=[pytest.mark.sanitize] * int(np.prod(row[0]) < 500))
        for row in rows
    ]


@DTYPES
@pytest.mark.parametrize(
    ("rows", "depth", "width"), shapes(((3, 43), 40, 72), ((257,), 64, 64), ((5, 999), 136, 1160))
)
@pytest.mark.parametrize(
    ("activation", "is_apart", "is_scaled"),
    [(0, False, False), (0, True, False), (1, False, True), (2, True, True)],
)
def test_gated(implementation, dtype, rows, depth, width, activation, is_apart, is_scaled):
    x, kernel = normal((*rows, depth), dtype), normal((depth, 2 * width), dtype, depth**-0.5)
    scales = scales_of(rows) if is_scaled else None
    run = jax.jit(partial(dense_gated, activation=activation, implementation=implementation))
    out = run(Scaled(x, scales), *np.split(kernel, 1 + is_apart, axis=1))
    halves = kernel.reshape(depth, 2, width)
    assert_rounded_twice(out, oracles.dense_gated(x, halves, None, scales, activation))


@pytest.mark.parametrize("activation", [0, 1, 2])
def test_gates_far_from_zero(implementation, activation):
    gates = np.resize([-3e30, -1e4, -90, -11, 0, 11, 90, 1e4, 3e30], 128)
    x = np.pad(np.stack([gates, np.ones(128)], 1), [(0, 0), (0, 6)]).astype(jnp.bfloat16)
    kernel, up = (np.eye(8)[:, [row] * 8].astype(jnp.bfloat16) for row in range(2))
    out = dense_gated(x, kernel, up, activation=activation, implementation=implementation)
    expected = oracles.dense_gated(x, kernel[:, None], up, activation=activation)
    np.testing.assert_allclose(oracles.as_float64(out), expected, rtol=2**-7, atol=1e-6)


@DTYPES
@pytest.mark.parametrize(
    ("rows", "depth", "heads", "key_heads", "width"),
    shapes(
        ((3, 43), 40, 3, 1, 64),
        ((257,), 64, 2, 1, 128),
        ((130,), 72, 3, 1, 256),
        ((5, 999), 136, 9, 3, 64),
        ((5, 999), 72, 4, 2, 128),
        ((5, 999), 328, 2, 2, 256),
    ),
)
@pytest.mark.parametrize("extras", ["", "biases", "norms", "biases and float32 norms"])
def test_heads(implementation, dtype, rows, depth, heads, key_heads, width, extras):
    x, scales = normal((*rows, depth), dtype), scales_of(rows) if extras else None
    ends = heads, heads + key_heads
    arrays = {"kernel": normal((depth, heads + 2 * key_heads, width), dtype, depth**-0.5)}
    if "biases" in extras:
        arrays["bias"] = normal(arrays["kernel"].shape[1:], dtype)
    weights = {
        f"{part}_{name}": own
        for name, array in arrays.items()
        for part, own in zip("qkv", np.split(array, ends, -2), strict=True)
    }
    if "norms" in extras:
        gammas = normal((2, width), "float32" if "float32" in extras else dtype)
        weights |= {"q_gamma": gammas[0], "k_gamma": gammas[1]}
    rotation = op_arguments.rotation(rows, width)
    run = jax.jit(partial(dense_heads, eps=0.01, implementation=implementation))
    expected = oracles.dense_heads(x, scales, rotation=rotation, **weights, eps=0.01)
    for out, wanted in zip(run(Scaled(x, scales), rotation, weights), expected, strict=True):
        assert_rounded_twice(out, wanted)


@DTYPES
@pytest.mark.parametrize(
    ("rows", "depth", "heads", "width"),
    shapes(
        ((3, 43), 40, 3, 32), ((1, 257), 64, 1, 64), ((5, 999), 136, 7, 64), ((5, 999), 72, 13, 32)
    ),
)
def test_rotary(implementation, dtype, rows, depth, heads, width):
    x, kernel = normal((*rows, depth), dtype), normal((depth, 3, heads, width), dtype, depth**-0.5)
    positions = np.random.default_rng(0).integers(500, size=rows)

    @jax.jit
    def run(x, kernel, positions):
        rotation = rotation_of(positions, np.float32(1e4 ** -(np.arange(0, width, 2) / width)))
        return dense_rotary(x, kernel, rotation, implementation=implementation)

    angles = positions[..., None] * 1e4 ** -(np.arange(0, width, 2) / width)
    rotation = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(*rows, width)
    assert_rounded_twice(run(x, kernel, positions), oracles.dense_rotary(x, kernel, rotation))


@needs_kernels
@pytest.mark.usefixtures("as_if_on_hopper")
def test_each_is_one_kernel_unless_it_is_differentiated():
    def each(x, kernel):
        rotation = jnp.ones((256, 32))
        qkv = dense_rotary(x, kernel.reshape(32, 3, 2, 32), rotation)
        weights = {f"{part}_kernel": kernel.reshape(32, 3, 64) for part in "qkv"}
        q, _, _ = dense_heads(x, jnp.ones((256, 64)), weights, eps=0.1)
        return qkv.sum() + q.sum() + dense_gated(x, kernel, activation=2).sum()

    arrays = jnp.ones((256, 32), jnp.bfloat16), jnp.ones((32, 192), jnp.bfloat16)
    for function, count in (each, 3), (jax.grad(each), 0):
        text = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("custom_call @jaxops_dense") == count
