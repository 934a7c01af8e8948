"""Shapes follow the kernels' edges: tiles of 32 or 64 scores a side, and blocks of 64 slots.

There are no tiles if a side has at most 16 tokens, or under 96 with at most 2^20 scores in all.
"""

import jax
import numpy as np
import pytest
from checks import (
    assert_close,
    assert_matches_oracle,
    assert_within,
    check_forward,
    check_gradients,
    check_last_of_many,
    golden,
    large,
    sanitized,
    split_arrays,
)
from op_arguments import FLOATS
from op_arguments import disentangled_attention as make_arguments

from jaxops import disentangled_attention


@pytest.mark.parametrize("case", ["config1", "config2", "config_fp16", "span64_fp16"])
def test_matches_tensorrt(implementation, case):
    run = golden(f"scores_{case}")
    scores = disentangled_attention(
        run["data0"],
        run["data1"],
        run["data2"],
        span=run["span"],
        factor=run["factor"],
        implementation=implementation,
    )
    assert_within(scores, run["output"], 1e-2 if scores.dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("dtype", [*FLOATS, "int8"])
@pytest.mark.parametrize(
    ("shape", "span"),
    [
        ((2, 3, 128, 128), 32),
        sanitized((2, 67, 131), 37),
        sanitized((2, 67, 80), 37),
        sanitized((2, 99, 131), 37),
        sanitized((2, 99, 112), 37),
        sanitized((3, 13, 35), 5),
        ((300, 60, 64), 5),
    ],
    ids=str,
)
def test_each_dtype(implementation, shape, span, dtype):
    arguments = make_arguments(shape, dtype, span=span)
    assert check_forward(disentangled_attention, arguments, implementation).dtype == dtype


@pytest.mark.parametrize(
    ("shape", "dtype", "positions"),
    [
        ((4, 64, 64), "float32", {"span": 4, "factor": 0.1}),
        ((4, 128, 128), "float32", {"span": 8, "factor": 0.05}),
        ((4, 64, 64), "float16", {"span": 4, "factor": 0.1}),
        ((1, 1), "float32", {"span": 1}),
        sanitized((2, 1, 200), "float16", {"span": 16}),
        ((2, 200, 1), "bfloat16", {"span": 16}),
        ((2, 20, 24), "float32", {"span": 1}),
        ((2, 20, 24), "float16", {"span": 1, "log_buckets": False}),
        ((2, 20, 24), "bfloat16", {"span": 2}),
        sanitized((2, 70, 24), "float16", {"span": 3}),
        ((2, 65, 63), "float32", {"span": 5}),
        ((2, 63, 65), "float32", {"span": 7, "log_buckets": 0}),
        ((2, 130, 72), "float32", {"span": 8, "max_position": 100}),
        # So low a max_position makes buckets skip slots, and spreads a tile over many blocks.
        sanitized((1, 150, 136), "float32", {"span": 128, "max_position": 70}),
        sanitized((2, 67, 131), "bfloat16", {"span": 37}),
        sanitized((1, 136, 200), "float16", {"span": 96, "log_buckets": False}),
        ((2, 24, 40), "bfloat16", {"span": 256}),
        ((1, 600, 600), "bfloat16", {"span": 256, "max_position": 512}),
        ((1, 520, 584), "float32", {"span": 512, "log_buckets": False}),
        ((1, 3, 3000), "float16", {"span": 32, "max_position": 2**20}),
        ((65537, 2, 3), "float32", {"span": 2}),
    ],
    ids=str,
)
def test_scores_and_gradients(implementation, shape, dtype, positions):
    arguments = make_arguments(shape, dtype, **positions)
    check_gradients(disentangled_attention, arguments, implementation)


@pytest.mark.parametrize("wrt", [["c2c"], ["c2p"], ["p2c"], ["c2p", "p2c"]], ids=str)
def test_gradients_of_some_inputs(implementation, wrt):
    check_gradients(disentangled_attention, make_arguments((2, 70, 66)), implementation, wrt=wrt)


def test_gradient_of_a_traced_factor(implementation):
    arguments = make_arguments(factor=np.array(0.37, np.float32))
    assert "factor" in check_gradients(disentangled_attention, arguments, implementation)


def _slots_read(table, length, span, implementation):
    """The slot that each score reads from `table`, which is "c2p" or "p2c"."""
    zeros = np.zeros((length, 2 * span), np.float32)
    tables = {"c2p": zeros, "p2c": zeros, table: zeros + np.arange(2 * span, dtype=np.float32)}
    c2c = np.zeros((length, length), np.float32)
    return np.asarray(
        disentangled_attention(c2c, **tables, span=span, factor=1, implementation=implementation)
    )


@pytest.mark.parametrize("table", ["c2p", "p2c"])
def test_both_tables_read_the_published_slots_of_span_4(implementation, table):
    slots = _slots_read(table, 10, 4, implementation)
    from_minus_9_to_9 = [*slots[0, :0:-1], *slots[:, 0]]
    assert from_minus_9_to_9 == [0, 0, 1, 1, 1, 1, 1, 2, 3, 4, 5, 6, 7, 7, 7, 7, 7, 7, 7]


@pytest.mark.parametrize("length", [300, 1024])
def test_buckets_do_not_depend_on_the_length(implementation, length):
    slots = _slots_read("c2p", length, 256, implementation)
    assert (slots[129, 0], slots[200, 0], slots[0, 200]) == (385, 425, 87)


def test_deberta_slots_saturate_at_the_published_distances(implementation):
    slots = _slots_read("p2c", 1024, 256, implementation)
    assert (slots[505, 0], slots[506, 0], slots[0, 511], slots[0, 512]) == (510, 511, 1, 0)


def _scores_of_constants(value, length, factor, implementation):
    c2c, table = np.full((2, length, length), value), np.full((2, length, 16), value)
    return disentangled_attention(
        c2c, table, table, span=8, factor=factor, implementation=implementation
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [1, 31, 33, 251])
def test_tile_tails(implementation, length):
    scores = _scores_of_constants(np.float32(1), length, 0.5, implementation)
    np.testing.assert_array_equal(scores, 1.5)


def test_float16_sum_does_not_overflow(implementation):
    scores = _scores_of_constants(np.float16(30000), 8, 0.125, implementation)
    assert_close(scores, np.full(scores.shape, 11250))


@pytest.mark.parametrize(
    ("value", "factor", "expected"),
    [
        (127, 0.25, 95),
        (-128, 0.25, -96),
        (127, 1, 127),
        (-128, 1, -128),
        (127, 1e30, 127),
        (1, 0.5, 2),
        (3, 0.5, 4),
        (-3, 0.5, -4),
        (127, 0, 0),
    ],
)
def test_int8_sums_widely_rounds_to_even_and_saturates(implementation, value, factor, expected):
    scores = _scores_of_constants(np.int8(value), 16, factor, implementation)
    np.testing.assert_array_equal(scores, expected)


def test_factor_may_be_traced_by_scan(implementation):
    arguments = make_arguments(dtype="bfloat16")
    arrays, _ = split_arrays(arguments)
    factors = np.float32([0.1, 0.0, 2.5])

    def layer(arrays, factor):
        scores = disentangled_attention(
            **arrays, span=arguments["span"], factor=factor, implementation=implementation
        )
        return arrays, scores

    _, layers = jax.lax.scan(layer, arrays, factors)
    for factor, scores in zip(factors, np.asarray(layers), strict=True):
        assert_matches_oracle(disentangled_attention, arguments | {"factor": factor}, scores)


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty(implementation, shape):
    check_gradients(disentangled_attention, make_arguments(shape), implementation)


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments = make_arguments((7, 256, 256), "float16", span=8)
    axes = {"c2c": 0, "c2p": 0, "p2c": 0}
    check_last_of_many(
        disentangled_attention, arguments, implementation, count=32771, axes=axes, result_axes=0
    )
