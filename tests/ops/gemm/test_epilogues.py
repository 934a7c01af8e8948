"""The gated GELU and the rotation, at shapes that cross the edges of their tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import needs_kernels

from jaxops.ops._gemm.gated_gelu import dense_gated_gelu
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


def shapes(*rows):
    return [
        pytest.param(*row, marks=[pytest.mark.sanitize] * int(np.prod(row[0]) < 500))
        for row in rows
    ]


@DTYPES
@pytest.mark.parametrize(
    ("rows", "depth", "width"), shapes(((3, 43), 40, 72), ((257,), 64, 64), ((5, 999), 136, 1160))
)
def test_gated_gelu(implementation, dtype, rows, depth, width):
    x, kernel = normal((*rows, depth), dtype), normal((depth, 2 * width), dtype, depth**-0.5)
    out = jax.jit(lambda *xs: dense_gated_gelu(*xs, implementation=implementation))(x, kernel)
    assert_rounded_twice(out, oracles.dense_gated_gelu(x, kernel.reshape(depth, 2, width)))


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
    def both(x, kernel):
        rotation = jnp.ones((256, 32))
        qkv = dense_rotary(x, kernel.reshape(32, 3, 2, 32), rotation)
        return qkv.sum() + dense_gated_gelu(x, kernel).sum()

    arrays = jnp.ones((256, 32), jnp.bfloat16), jnp.ones((32, 192), jnp.bfloat16)
    for function, count in (both, 2), (jax.grad(both), 0):
        text = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("custom_call @jaxops_dense") == count
