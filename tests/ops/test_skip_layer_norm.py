"""Shapes follow the kernel's edges.

A row sits in one warp's registers below width 1024, and in several warps' up to 8192. Wider rows,
and widths that are no multiple of 8, are streamed. The launch changes at about 2000 and 8000
rows, and at 12 million elements. Under 2048 rows, 16-bit widths from 264 to 1024 have a kernel of
their own for each 256 columns, unless the sum is returned.
"""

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
from op_arguments import skip_layer_norm as make_arguments

from jaxops import skip_layer_norm


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [30, 768, 2056])
def test_each_dtype_with_weights_in_that_dtype(implementation, width, dtype):
    arguments = make_arguments((2, 3, width), dtype, weight_dtype=dtype, return_sum=True)
    out, total = check_forward(skip_layer_norm, arguments, implementation)
    assert out.dtype == total.dtype == dtype


@pytest.mark.parametrize("absent", [{}, {"bias": None}], ids=["bias", "no bias"])
@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype"),
    [
        sanitized((1, 264), "float16", "float32"),
        ((4, 512), "bfloat16", "bfloat16"),
        sanitized((3, 520), "bfloat16", "bfloat16"),
        ((6, 768), "float16", "float32"),
        sanitized((5, 776), "float16", "float16"),
        ((2047, 1024), "bfloat16", "float32"),
    ],
    ids=str,
)
def test_few_rows(implementation, shape, dtype, weight_dtype, absent):
    arguments = make_arguments(shape, dtype, weight_dtype=weight_dtype, **absent)
    check_forward(skip_layer_norm, arguments, implementation)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((40,), "float32"),
        ((3, 8200), "float16"),
        ((5, 512), "bfloat16"),
        ((2101, 384), "float16"),
        ((2101, 1024), "bfloat16"),
        ((2101, 2056), "float32"),
        ((8200, 520), "float16"),
        ((16384, 768), "bfloat16"),
        ((70001, 8), "bfloat16"),
        ((70001, 30), "float32"),
    ],
    ids=str,
)
def test_without_bias_or_sum(implementation, shape, dtype):
    out = check_forward(skip_layer_norm, make_arguments(shape, dtype, bias=None), implementation)
    assert out.dtype == dtype


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        sanitized((5, 1), "float32"),
        sanitized((5, 8), "float16"),
        sanitized((7, 30), "bfloat16"),
        ((1, 264), "float32"),
        ((2, 9, 768), "bfloat16"),
        ((2, 9, 768), "float32"),
        sanitized((5, 1001), "float16"),
        sanitized((9, 1024), "float32"),
        sanitized((9, 1032), "bfloat16"),
        ((5, 2048), "float32"),
        ((5, 4096), "float16"),
        sanitized((3, 8192), "bfloat16"),
        ((3, 8192), "float32"),
        sanitized((3, 9000), "float32"),
        # Past 4096 rows, the backward pass has all the blocks that it may have.
        sanitized((4101, 40), "float16"),
        sanitized((4101, 30), "float32"),
        ((2101, 768), "bfloat16"),
        sanitized((2101, 1032), "float16"),
        ((70001, 16), "float32"),
    ],
    ids=str,
)
def test_gradients(implementation, shape, dtype):
    arguments = make_arguments(shape, dtype, eps=1e-2, return_sum=True)
    check_gradients(skip_layer_norm, arguments, implementation)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [30, 256])
def test_gradients_of_16_bit_weights_add_up_in_float32(implementation, width, dtype):
    arguments = make_arguments((600, width), dtype, weight_dtype=dtype)
    check_gradients(skip_layer_norm, arguments, implementation)


@pytest.mark.parametrize("name", ["beta", "bias"])
@pytest.mark.parametrize("width", [30, 64, 384])
def test_weights_of_mixed_dtypes(implementation, width, name):
    arguments = make_arguments((5, width), "bfloat16")
    arguments[name] = arguments[name].astype(arguments["x"].dtype)
    check_gradients(skip_layer_norm, arguments, implementation)


@pytest.mark.parametrize("width", [30, 768])
def test_gradients_without_bias(implementation, width):
    check_gradients(skip_layer_norm, make_arguments((9, width), bias=None), implementation)


@pytest.mark.parametrize(
    ("width", "wrt"),
    [
        (64, ["x"]),
        (64, ["skip"]),
        sanitized(64, ["gamma"]),
        (64, ["bias"]),
        (30, ["skip"]),
        (30, ["beta", "bias"]),
    ],
    ids=str,
)
def test_gradients_of_some_inputs(implementation, width, wrt):
    check_gradients(skip_layer_norm, make_arguments((9, width)), implementation, wrt=wrt)


@pytest.mark.parametrize("result", [0, 1], ids=["out", "sum"])
def test_gradients_through_one_result(implementation, result):
    arguments = make_arguments(return_sum=True)
    check_gradients(skip_layer_norm, arguments, implementation, through=[result])


def test_the_sum_is_normalised_before_it_is_rounded(implementation):
    arguments = make_arguments((4, 64), "bfloat16", return_sum=True)
    arguments["skip"][:] = 16
    check_forward(skip_layer_norm, arguments, implementation)


def test_a_sum_past_float16_still_normalises(implementation):
    arguments = make_arguments((4, 64), "float16")
    arguments["x"] = arguments["x"] * np.float16(1000) + np.float16(50000)
    arguments["skip"][:] = 50000
    check_forward(skip_layer_norm, arguments | {"bias": None}, implementation)


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [256, 1001, 8192])
def test_an_outlier_in_the_first_column_costs_no_accuracy(implementation, width):
    arguments = make_arguments((64, width), "float32")
    arguments["x"][:, 0] = np.geomspace(1, 60000, 64)
    check_gradients(skip_layer_norm, arguments, implementation)


def _plain_norm(x, beta, implementation):
    ones = np.ones(x.shape[-1], np.float32)
    return skip_layer_norm(x, np.zeros_like(x), ones, beta * ones, implementation=implementation)


@pytest.mark.parametrize("width", [768, 1004, 4096])
def test_variance_does_not_cancel(implementation, width):
    x = np.tile(np.float32([40000, 40001, 40002, 40003]), (2, width // 4))
    expected = np.tile(np.array([-3, -1, 1, 3]) / np.sqrt(5), (2, width // 4))
    assert_close(_plain_norm(x, 0, implementation), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("width", [768, 1000, 1001, 3000])
def test_constant_rows_give_exactly_beta(implementation, width, dtype):
    x = np.repeat(np.array([[0], [1234.567]], dtype), width, axis=1)
    np.testing.assert_array_equal(_plain_norm(x, 0.5, implementation), 0.5)


def test_a_nan_stays_in_its_row(implementation):
    arguments = make_arguments()
    arguments["x"][1, 2, 5] = np.nan
    out = check_forward(skip_layer_norm, arguments, implementation)
    assert np.isnan(out).sum() == out.shape[-1]


@pytest.mark.parametrize(("flag", "results"), [(0, np.ndarray), (1, tuple)])
def test_return_sum_takes_0_and_1(implementation, flag, results):
    arguments = make_arguments(return_sum=flag)
    assert isinstance(check_forward(skip_layer_norm, arguments, implementation), results)


def test_no_rows(implementation):
    check_gradients(skip_layer_norm, make_arguments((2, 0, 32), return_sum=True), implementation)


def test_no_channels(implementation):
    check_forward(skip_layer_norm, make_arguments((3, 0)), implementation)


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments = make_arguments((251, 512), "float16")
    axes = {"x": 0, "skip": 0}
    check_last_of_many(
        skip_layer_norm, arguments, implementation, count=4194305, axes=axes, result_axes=0
    )
