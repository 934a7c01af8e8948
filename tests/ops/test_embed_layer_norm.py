"""Shapes follow the edges of the LayerNorm kernels, which test_skip_layer_norm.py describes."""

import jax
import numpy as np
import pytest
from checks import (
    assert_close,
    check_forward,
    check_gradients,
    check_last_of_many,
    large,
    sanitized,
)
from op_arguments import FLOATS
from op_arguments import embed_layer_norm as make_arguments

from jaxops import embed_layer_norm

INT32 = np.iinfo(np.int32)


@pytest.mark.parametrize("out_dtype", [None, *FLOATS])
@pytest.mark.parametrize("table_dtype", FLOATS)
def test_each_pair_of_dtypes(implementation, table_dtype, out_dtype):
    expected_dtype = out_dtype or table_dtype
    # The default dtype takes the streamed path, so that both paths meet every table dtype.
    shape = (2, 5, 96 if out_dtype else 30)
    arguments = make_arguments(shape, table_dtype, weight_dtype=expected_dtype, dtype=out_dtype)
    assert check_forward(embed_layer_norm, arguments, implementation).dtype == expected_dtype


@pytest.mark.parametrize(
    "extras",
    [
        [],
        ["mask"],
        ["type_table"],
        ["position_table"],
        ["type_table", "type_ids"],
        ["position_table", "position_ids"],
        ["type_table", "type_ids", "position_table", "mask"],
    ],
    ids=str,
)
def test_each_table_is_optional(implementation, extras):
    check_gradients(embed_layer_norm, make_arguments(extras=extras), implementation)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 5, 1), "float32"),
        sanitized((3, 7, 30), "float16"),
        ((9, 384), "bfloat16"),
        sanitized((2, 2, 5, 768), "bfloat16"),
        ((2, 5, 1001), "bfloat16"),
        ((2, 5, 1024), "float32"),
        sanitized((2, 5, 1032), "float32"),
        ((2, 3, 8192), "float16"),
        sanitized((2, 3, 9000), "float32"),
        sanitized((41, 101, 40), "bfloat16"),
        ((41, 101, 30), "float32"),
        ((21, 101, 1032), "float16"),
    ],
    ids=str,
)
def test_gradients_with_repeated_ids(implementation, shape, dtype):
    check_gradients(embed_layer_norm, make_arguments(shape, dtype, eps=1e-2), implementation)


@pytest.mark.parametrize(
    ("table_dtype", "out_dtype", "weight_dtype"),
    [
        ("float32", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "bfloat16"),
        ("float16", "bfloat16", "float16"),
    ],
)
def test_gradients_of_mixed_dtypes(implementation, table_dtype, out_dtype, weight_dtype):
    arguments = make_arguments((6, 50, 64), table_dtype, weight_dtype=weight_dtype, dtype=out_dtype)
    check_gradients(embed_layer_norm, arguments, implementation)


@pytest.mark.parametrize(
    "wrt", [["word_table"], ["type_table"], ["position_table", "beta"], ["gamma"]], ids=str
)
def test_gradients_of_some_inputs(implementation, wrt):
    check_gradients(embed_layer_norm, make_arguments(), implementation, wrt=wrt)


def _with_bad_ids(width):
    """The first sequence has only bad ids, and so does the masked second one."""
    arguments = make_arguments((4, 8, width))
    arguments["token_ids"][:2, :4] = [-1, len(arguments["word_table"]), INT32.min, INT32.max]
    arguments["type_ids"][:2, 4:6] = [-1, len(arguments["type_table"])]
    arguments["position_ids"][:2, 6:] = [-1, len(arguments["position_table"])]
    arguments["mask"][:2] = [[1], [0]]
    return arguments


@pytest.mark.parametrize("width", [30, 64])
def test_bad_ids_give_nan_unless_masked(implementation, width):
    out = check_forward(embed_layer_norm, _with_bad_ids(width), implementation)
    assert np.isnan(out[0]).all()
    assert not out[1].any()
    assert np.isfinite(out[2:]).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [30, 64, 1032])
def test_bad_ids_add_nothing_to_gradients(implementation, width):
    check_gradients(embed_layer_norm, _with_bad_ids(width), implementation)


def test_traced_int64_ids_do_not_wrap_into_the_table(implementation):
    arguments = make_arguments(extras=[])
    ids = arguments.pop("token_ids").astype(np.int64)
    ids[0, :2] = [2**32 + 1, -(2**32)]
    with jax.enable_x64(True):
        out = jax.jit(lambda x: embed_layer_norm(x, **arguments, implementation=implementation))(
            ids
        )
    np.testing.assert_array_equal(np.isnan(out).all(-1), np.abs(ids) >= 2**32)


def test_bool_mask(implementation):
    arguments = make_arguments()
    check_forward(embed_layer_norm, arguments | {"mask": arguments["mask"] > 1}, implementation)


@pytest.mark.parametrize("shape", [(7,), (1, 7)], ids=str)
def test_position_ids_shared_by_all_sequences(implementation, shape):
    arguments = make_arguments(position_ids=np.arange(8, 1, -1).reshape(shape))
    check_forward(embed_layer_norm, arguments, implementation)


def test_position_ids_allow_a_sequence_past_the_table(implementation):
    arguments = make_arguments()
    arguments["position_table"] = arguments["position_table"][:3]
    arguments["position_ids"] %= 3
    check_forward(embed_layer_norm, arguments, implementation)


@pytest.mark.parametrize("shape", [(70001, 1, 16), (1, 70001, 30)], ids=str)
def test_more_than_65535_rows(implementation, shape):
    arguments = make_arguments(shape, extras=["position_table", "mask"], vocabulary=1000)
    check_forward(embed_layer_norm, arguments, implementation)


def _plain_norm(table, beta, implementation):
    ids, ones = np.arange(len(table)), np.ones(table.shape[-1], np.float32)
    return embed_layer_norm(ids, table, ones, beta * ones, implementation=implementation)


def test_variance_does_not_cancel(implementation):
    table = np.tile(np.float32([40000, 40001, 40002, 40003]), (2, 192))
    expected = np.tile(np.array([-3, -1, 1, 3]) / np.sqrt(5), (2, 192))
    assert_close(_plain_norm(table, 0, implementation), expected)


@pytest.mark.parametrize("width", [768, 1000, 1001])
def test_constant_rows_give_exactly_beta(implementation, width):
    table = np.repeat(np.float32([[0], [1234.567]]), width, axis=1)
    np.testing.assert_array_equal(_plain_norm(table, 0.5, implementation), 0.5)


@pytest.mark.parametrize("shape", [(0, 7, 32), (3, 0, 32)], ids=str)
def test_no_tokens(implementation, shape):
    check_gradients(embed_layer_norm, make_arguments(shape), implementation)


def test_no_channels(implementation):
    check_forward(embed_layer_norm, make_arguments((3, 7, 0)), implementation)


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments = make_arguments((13, 8, 512), "float16", extras=["position_table"])
    check_last_of_many(
        embed_layer_norm,
        arguments,
        implementation,
        count=524289,
        axes={"token_ids": 0},
        result_axes=0,
    )
