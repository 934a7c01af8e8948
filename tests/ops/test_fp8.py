"""The FP8 ops round as their oracles do, at shapes that cross the edges of their tiles."""

import fp8_oracles
import jax.numpy as jnp
import numpy as np
import op_arguments
import pytest
from checks import sanitized
from flash_checks import runs
from oracles import as_float64

from jaxops.core.op import OPS
from jaxops.ops._attention.key_ranges import find_key_tiles

DTYPES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
_random = np.random.default_rng(0)


@pytest.fixture
def run(hopper_implementation):
    """An op's results in the order of its spec, and its oracle's."""

    def run(name, **arguments):
        spec = OPS[name].spec
        results = OPS[name](**arguments, implementation=hopper_implementation)
        return [results[n] for n in spec.outputs if n in results], getattr(fp8_oracles, name)(
            **arguments
        )

    return run


def normal(shape, dtype, scale=1.0):
    values = _random.standard_normal(shape) * scale
    return fp8_oracles.rounded(values) if dtype == "e4m3" else values.astype(jnp.dtype(dtype))


def exact_projection(rows, depth, outputs, dtype, largest_power=2):
    """Small whole numbers and powers of two, so that it is exact in any precision."""
    return {
        "x": fp8_oracles.rounded(_random.integers(-1, 2, (*rows, depth))),
        "kernel": fp8_oracles.rounded(_random.integers(-1, 2, (*outputs, depth))),
        "kernel_scales": np.float32(2.0 ** _random.integers(-3, largest_power + 1, outputs)),
        "bias": _random.integers(-2, 3, outputs).astype(jnp.dtype(dtype)),
    }


def assert_rounded(actual, expected, slack):
    """`actual` is the rounding of something within `slack` of `expected`."""
    nearest = (
        fp8_oracles.rounded if actual.dtype.itemsize == 1 else lambda x: x.astype(actual.dtype)
    )
    low, high = (as_float64(nearest(expected + sign * slack)) for sign in (-1, 1))
    np.testing.assert_array_equal(as_float64(actual), np.clip(as_float64(actual), low, high))
    np.testing.assert_array_equal(np.isnan(as_float64(actual)), np.isnan(expected))


@DTYPES
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [
        sanitized((3, 43), 48, 80),
        sanitized((1,), 144, 16),
        ((5, 999), 272, 1168),
        ((70,), 4096, 128),
    ],
)
def test_dense(run, dtype, gelu, rows, depth, width):
    x, kernel = normal((*rows, depth), "e4m3", 100), normal((width, depth), "e4m3", 100)
    x.reshape(-1, depth)[1::7] = 0
    # From far below what e4m3 holds to far above.
    x_scales = np.float32(10 ** _random.uniform(-8, 1, rows))
    kernel_scales = np.float32(_random.uniform(0.5, 2, width) / 20 / depth**0.5)
    arguments = {"x": x, "kernel": kernel, "kernel_scales": kernel_scales, "gelu": gelu}
    for scales in {"x_scales": x_scales}, {}:
        (out,), expected = run("fp8_dense", **arguments, **scales, bias=normal(width, dtype))
        # Hopper's 8-bit sums keep about 14 bits of their largest term, at each step of 32.
        typical = 500 * scales.get("x_scales", np.float32(1))[..., None]
        assert_rounded(out, expected, 1e-5 + typical * 2**-11 * (16 + depth / 32))
        assert not gelu or np.size(out) < 99 or as_float64(out).max() == 448


def check_norm(results, expected):
    (out, rounded, scales), size = results, np.abs(expected[0]).max(-1, keepdims=True)
    assert_rounded(out, expected[0], 1e-5 * size)
    assert_rounded(rounded, expected[1], 1e-5 * 448)
    np.testing.assert_allclose(scales, expected[2], 1e-5)


@DTYPES
@pytest.mark.parametrize("width", [sanitized(8), sanitized(392), 768, 1024, sanitized(1544)])
@pytest.mark.parametrize("size", [0, 1e-4, 1, 3000])
def test_skip_layer_norm(run, dtype, width, size):
    x, skip = normal((2, 3, 7, width), dtype)
    gamma, beta = normal((2, width), dtype, size)
    x[0, 1] = np.nan
    check_norm(*run("fp8_skip_layer_norm", x=x, skip=skip, gamma=gamma, beta=beta))


@DTYPES
@pytest.mark.parametrize(
    ("rows", "depth", "width", "size"),
    [
        sanitized((3, 43), 48, 384, 1),
        sanitized((200,), 528, 768, 3000),
        ((1,), 16, 768, 0),
        ((5, 3499), 16, 384, 1e-4),
        ((17001,), 144, 768, 1),
    ],
)
def test_dense_skip_layer_norm(run, dtype, rows, depth, width, size):
    gamma, beta = normal((2, width), dtype, size)
    skip = normal((*rows, width), dtype)
    skip.reshape(-1, width)[1::7, 5] = skip.reshape(-1, width)[2::7, -1] = np.nan
    projection = exact_projection(rows, depth, (width,), dtype, largest_power=-2)
    arguments = {"skip": skip, "gamma": gamma, "beta": beta}
    check_norm(*run("fp8_dense_skip_layer_norm", **arguments, **projection))


@DTYPES
@pytest.mark.parametrize("width", [sanitized(72), 768])
def test_embed_layer_norm(run, dtype, width):
    ids = dict(
        zip(
            ("token_ids", "type_ids", "position_ids"),
            _random.integers(9, size=(3, 2, 11)),
            strict=True,
        )
    )
    tables = {f"{name}_table": normal((9, width), dtype) for name in ("word", "type", "position")}
    gamma, beta = normal((2, width), dtype)
    mask = runs([(1, 11)], [(1, 4), (0, 7)])
    check_norm(*run("fp8_embed_layer_norm", **ids, **tables, gamma=gamma, beta=beta, mask=mask))


@DTYPES
@pytest.mark.parametrize("bias", ["none", "distance", "tables"])
@pytest.mark.parametrize(
    ("batch", "length", "width"),
    [sanitized(1, 70, 32), sanitized(2, 200, 64), (2, 130, 128), (50, 60, 32), (9, 600, 64)],
)
def test_attention(run, dtype, bias, batch, length, width):
    qkv = normal((batch, length, 3, 3, width), dtype)
    qkv[:, :, 2, 0] *= 2000
    mask = np.tile(runs([(1, length // 4), (2, length - length // 4 - 9), (0, 9)]), (batch, 1))
    arguments = {
        "none": {},
        "distance": {"distance_bias": normal((3, 41), "float32")},
        "tables": {name: normal((16, 3, width), dtype) for name in ("pos_q", "pos_k")},
    }[bias]
    (out, _), (expected, _) = run(
        "fp8_attention", qkv=qkv, query_mask=mask, key_mask=mask, **arguments
    )
    # The kernel rounds attention's weights to 16 bits.
    sizes = np.array([2000, 1, 1])[:, None]
    assert_rounded(out, expected, 4 * float(jnp.finfo(dtype).eps) * sizes)
    assert as_float64(out).max() == 448


@pytest.mark.sanitize
def test_attention_over_a_long_row_of_texts(run):
    ends = np.array([30, 700, 701, 1500, 2100])
    texts = np.searchsorted(ends, np.arange(2100), "right")[None]
    key_tiles = find_key_tiles(*np.int32([np.append(0, ends)[texts], ends[texts] - 1]))
    tables = {name: normal((16, 1, 32), "float16") for name in ("pos_q", "pos_k")}
    masks = dict.fromkeys(("query_mask", "key_mask"), np.int32(texts + 1))
    qkv = normal((1, 2100, 3, 1, 32), "float16")
    (out, _), (expected, _) = run("fp8_attention", qkv=qkv, key_tiles=key_tiles, **masks, **tables)
    assert_rounded(out, expected, 4 * float(jnp.finfo("float16").eps))


@DTYPES
@pytest.mark.parametrize("width", [sanitized(8), sanitized(576), 1024, 4096, sanitized(4104), 8192])
def test_pre_norm(run, dtype, width):
    x, skip = normal((2, 3, 7, width), dtype)
    x[0, 1], x[0, 2, 5], x[0, 3] = np.nan, 30000, 0
    (out, total), expected = run("fp8_pre_norm", x=x, skip=skip)
    assert_rounded(out, expected[0], 1e-5 * np.abs(expected[0]))
    assert_rounded(total, expected[1], 1e-6 * np.abs(expected[1]))
    (out,), expected = run("fp8_pre_norm", x=x, eps=0.1)
    assert_rounded(out, expected, 1e-5 * np.abs(expected))


@DTYPES
@pytest.mark.parametrize("activation", [0, 1, 2])
@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [sanitized((3, 43), 48, 80), sanitized((1,), 144, 16), ((5, 999), 272, 1168)],
)
def test_dense_gated(run, dtype, activation, rows, depth, width):
    projection = exact_projection(rows, depth, (2, width), dtype)
    (out,), expected = run("fp8_dense_gated", **projection, activation=activation)
    assert_rounded(out, expected, 2e-4 + 1e-5 * np.abs(expected))
    assert np.size(out) < 99 or as_float64(out).max() == 448


@DTYPES
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "heads", "key_heads", "width"),
    [
        sanitized((3, 43), 48, 3, 1, 64),
        sanitized((1,), 144, 2, 1, 128),
        ((5, 999), 272, 9, 3, 64),
        ((5, 999), 128, 4, 2, 128),
    ],
)
def test_dense_heads(run, dtype, has_norms, rows, depth, heads, key_heads, width):
    arguments = exact_projection(rows, depth, (heads + 2 * key_heads, width), dtype)
    if has_norms:
        arguments |= {"q_gamma": normal(width, dtype), "k_gamma": normal(width, "float32")}
    rotation = op_arguments.rotation(rows, width)
    results = run("fp8_dense_heads", **arguments, rotation=rotation, key_heads=key_heads)
    for out, expected in zip(*results, strict=True):
        assert_rounded(out, expected, 1e-5 * np.abs(expected).max(-1, keepdims=True))


@DTYPES
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("batch", "length", "width"), [sanitized(2, 200, 64), sanitized(1, 70, 128), (9, 600, 128)]
)
def test_flash_attention(run, dtype, is_causal, batch, length, width):
    q, k = normal((batch, length, 6, width), dtype), normal((batch, length, 2, width), dtype)
    v = normal(k.shape, dtype, 50)
    mask = np.tile(runs([(1, length // 4), (2, length - length // 4 - 9), (0, 9)]), (batch, 1))
    masks = {"query_mask": mask, "key_mask": mask}
    (out, _), (expected, _) = run(
        "fp8_flash_attention", q=q, k=k, v=v, **masks, is_causal=is_causal
    )
    assert_rounded(out, expected, 4 * float(jnp.finfo(dtype).eps) * 50)
