"""The sparse head's kernel, at shapes that cross the edges of its tiles."""

import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import assert_close, exact_values, sanitized

from jaxops.core.op import OPS


def make_arguments(rows, length, width, words, texts, dtype="bfloat16"):
    """Texts of random lengths lie end to end, before some padding. Every logit is exact."""
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    return {
        "vectors": exact_values(rng, (rows, length, width)).astype(dtype),
        "table": (exact_values(rng, (words, width)) / 4).astype(dtype),
        "bias": np.float32(exact_values(rng, words) - width**0.5 // 2),
        "text_indices": np.sort(rng.integers(texts + 1, size=(rows, length), dtype=np.int32)),
        "texts": texts,
    }


def check(arguments, implementation):
    found = OPS["sparse_head"](**arguments, implementation=implementation)["out"]
    assert_close(found, expected := oracles.sparse_head(**arguments))
    return expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "sizes",
    [
        sanitized((1, 9, 8, 7, 1)),
        sanitized((3, 131, 72, 301, 4)),
        sanitized((1, 500, 328, 417, 700)),
        # More jobs than multiprocessors, and tokens enough for two bands of unequal sizes.
        (1, 1000, 64, 9001, 2),
        (2, 2700, 1024, 1400, 40),
    ],
    ids=str,
)
def test_sizes_that_fit_no_tile(hopper_implementation, sizes, dtype):
    expected = check(make_arguments(*sizes, dtype), hopper_implementation)
    assert 0 < np.count_nonzero(expected) < expected.size


@pytest.mark.parametrize("bias", [None, np.ones(300, jnp.bfloat16)], ids=["no_bias", "bfloat16"])
def test_texts_may_be_scattered_and_padding_may_hold_anything(hopper_implementation, bias):
    arguments = make_arguments(2, 450, 16, 300, 5) | {"bias": bias}
    arguments["text_indices"] = indices = np.random.default_rng(0).integers(-2, 8, (2, 450))
    arguments["vectors"][(indices < 0) | (indices >= 5)] = np.nan
    assert np.isfinite(check(arguments, hopper_implementation)).all()


def test_a_nan_spoils_its_own_text_alone(hopper_implementation):
    arguments = make_arguments(1, 1200, 16, 300, 3)
    arguments["vectors"][0, 450, 3] = np.nan
    assert np.isnan(check(arguments, hopper_implementation)).sum(2).tolist() == [[0, 300, 0]]
