"""Shapes follow the kernels' edges.

D is read in vectors if it is a multiple of 8. Up to 4 or 8 parts of one dtype, with float32 lse,
are taken all at once. Others are taken four at a time, by variants for up to 8 and up to 128.
"""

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
from op_arguments import attention_update as make_arguments

from jaxops import attention_update

BOTH = ("lse", "go")
VECTOR_AND_SCALAR = [16, 5]


@pytest.mark.parametrize("out_dtype", [None, *FLOATS])
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_pair_of_dtypes(implementation, dtype, out_dtype):
    # The default dtype takes the scalar path, so that both paths meet every dtype of go.
    shape = (3, 2, 5, 64 if out_dtype else 20)
    arguments = make_arguments(shape, dtype, lse_dtype=dtype, out_dtype=out_dtype)
    output, lse_m = check_forward(attention_update, arguments, implementation)
    assert (output.dtype, lse_m.dtype) == (out_dtype or dtype, "float32")


@pytest.mark.parametrize(
    ("shape", "dtype", "stacked"),
    [
        sanitized((1, 7, 8), "float32", ()),
        ((2, 24), "float32", ()),
        ((2, 3, 37, 64), "bfloat16", ()),
        sanitized((3, 37, 1), "float16", BOTH),
        ((4, 37, 128), "float16", ("go",)),
        sanitized((5, 37, 20), "bfloat16", ("lse",)),
        sanitized((6, 37, 24), "bfloat16", BOTH),
        sanitized((8, 37, 72), "float32", ()),
        sanitized((9, 37, 40), "bfloat16", ()),
        ((9, 7, 33), "float32", ("go",)),
        ((2, 3, 1032), "float16", ()),
        ((3, 3, 1001), "float32", BOTH),
        sanitized((127, 5, 3), "float32", BOTH),
        sanitized((128, 5, 16), "float16", BOTH),
        ((2, 70001, 8), "bfloat16", ()),
        ((2, 70001, 3), "float32", BOTH),
    ],
    ids=str,
)
def test_merge_and_gradients(implementation, shape, dtype, stacked):
    arguments = make_arguments(shape, dtype, stacked=stacked, sp=shape[0])
    check_gradients(attention_update, arguments, implementation)


def test_the_longest_lists(implementation):
    check_forward(attention_update, make_arguments((128, 5, 8), "bfloat16"), implementation)


@pytest.mark.parametrize(
    ("shape", "dtype", "out_dtype"),
    [
        sanitized((2, 9, 64), "bfloat16", None),
        ((5, 9, 5), "float16", None),
        ((10, 9, 16), "float16", "bfloat16"),
    ],
    ids=str,
)
def test_float32_parts_mix_with_16_bit_parts(implementation, shape, dtype, out_dtype):
    arguments = make_arguments(shape, dtype, lse_dtype=dtype, out_dtype=out_dtype)
    arguments["go"][-1] = arguments["go"][-1].astype(np.float32) / 3
    arguments["lse"][0] = arguments["lse"][0].astype(np.float32) / 3
    check_gradients(attention_update, arguments, implementation)


def test_output_has_the_widest_dtype_of_the_parts(implementation):
    arguments = make_arguments(dtype="bfloat16", lse_dtype="float16")
    arguments["go"][1] = arguments["go"][1].astype(np.float32)
    output, _ = check_forward(attention_update, arguments, implementation)
    assert output.dtype == np.float32


def test_by_default_there_is_no_lse_m(implementation):
    arguments = make_arguments()
    parts = {name: tuple(arguments[name]) for name in BOTH}
    _, lse_m = check_forward(attention_update, parts, implementation)
    assert lse_m is None


def test_gradients_without_lse_m(implementation):
    check_gradients(attention_update, make_arguments(update_type=0), implementation)


@pytest.mark.parametrize("result", [0, 1], ids=["output", "lse_m"])
def test_gradients_through_one_result(implementation, result):
    check_gradients(attention_update, make_arguments(), implementation, through=[result])


@pytest.mark.parametrize("stacked", [(), BOTH], ids=["lists", "stacked"])
@pytest.mark.parametrize("wrt", BOTH)
def test_gradients_of_one_input(implementation, wrt, stacked):
    check_gradients(attention_update, make_arguments(stacked=stacked), implementation, wrt=[wrt])


def test_gradients_of_some_parts(implementation):
    lse = np.log(np.float32([[1], [3], [4]]))
    go = np.float32([8, 16, 0]).reshape(3, 1, 1).repeat(8, axis=2)

    def total(second_lse, first_go):
        parts = [lse[0], second_lse, lse[2]], [first_go, go[1], go[2]]
        return attention_update(*parts, implementation=implementation)[0].sum()

    d_lse, d_go = jax.jit(jax.grad(total, (0, 1)))(lse[1], go[0])
    # The weights are 1/8, 3/8 and 4/8, and each of the 8 outputs is 7.
    assert_close(d_lse, [8 * 3 / 8 * (16 - 7)])
    assert_close(d_go, np.full((1, 8), 1 / 8))


def test_merging_parts_gives_attention_over_all_keys(implementation):
    rng = np.random.default_rng(0)
    scores, values = 3 * rng.standard_normal((5, 30)), rng.standard_normal((30, 16))

    def attend(keys):
        weights = np.exp(scores[:, keys])
        return np.log(weights.sum(1)), weights @ values[keys] / weights.sum(1, keepdims=True)

    lse, go = zip(*map(attend, np.split(np.arange(30), [1, 12])), strict=True)
    output, lse_m = attention_update(lse, go, update_type=1, implementation=implementation)
    expected_lse, expected_output = attend(np.arange(30))
    assert_close(output, expected_output)
    assert_close(lse_m, expected_lse)


@pytest.mark.parametrize("width", VECTOR_AND_SCALAR)
def test_weights_use_the_natural_log_and_sum_to_1(implementation, width):
    lse = np.float32([[np.log(2), -1e30, 1e30, 500], [np.log(8), -1e30, 1e30, -500]])
    go = np.float32([[1, 1, 1, 1], [3, 1, 3, 3]])[..., None].repeat(width, axis=2)
    output, _ = attention_update(lse, go, implementation=implementation)
    assert_close(output, np.repeat([[2.6], [1], [2], [1]], width, axis=1))


def test_gradients_at_extreme_lse(implementation):
    arguments = make_arguments(stacked=BOTH)
    arguments["lse"] += np.float32([-1e30, 1e30, 5000, -5000, 100])
    check_gradients(attention_update, arguments, implementation)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [sanitized((3, 6, 16), "bfloat16"), ((3, 6, 5), "float32"), ((10, 6, 16), "float16")],
    ids=str,
)
def test_empty_parts_are_ignored_even_if_nan(implementation, shape, dtype):
    arguments = make_arguments(shape, dtype, stacked=BOTH)
    lse, go = arguments["lse"], arguments["go"]
    lse[:, 0] = -np.inf
    lse[:, 1] = np.inf
    lse[0, 2], lse[-1, 3], lse[:-1, 4] = -np.inf, np.inf, -np.inf
    is_empty = np.isinf(lse)
    go[is_empty] = np.nan
    gradients = check_gradients(attention_update, arguments, implementation)
    assert not gradients["lse"][is_empty].any()
    assert not gradients["go"][is_empty].any()


def test_all_parts_empty_gives_0_and_minus_infinity(implementation):
    lse, go = np.float32([[-np.inf], [np.inf]]), np.full((2, 1, 8), np.nan, np.float32)
    output, lse_m = attention_update(lse, go, update_type=1, implementation=implementation)
    np.testing.assert_array_equal(output, 0)
    np.testing.assert_array_equal(lse_m, -np.inf)


@pytest.mark.parametrize("width", VECTOR_AND_SCALAR)
def test_nan_lse_gives_nan_in_its_row(implementation, width):
    arguments = make_arguments((3, 5, width), stacked=BOTH)
    lse = arguments["lse"]
    lse[0, 0] = lse[2, 1] = np.nan
    lse[:, 2] = [-np.inf, np.nan, np.inf]
    output, lse_m = check_forward(attention_update, arguments, implementation)
    assert np.isnan(output).all(1).tolist() == np.isnan(lse_m).tolist() == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("shape", [(2, 0, 8), (2, 5, 0)], ids=str)
def test_empty_arrays(implementation, shape):
    check_gradients(attention_update, make_arguments(shape), implementation)


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments = make_arguments((2, 251, 128), "float16")
    axes = {"lse": 0, "go": 0}
    check_last_of_many(
        attention_update, arguments, implementation, count=16777467, axes=axes, result_axes=(0, 0)
    )
