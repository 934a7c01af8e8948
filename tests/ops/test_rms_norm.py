"""Shapes follow the edges of the LayerNorm's kernels, which test_skip_layer_norm.py describes."""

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
from op_arguments import rms_norm as make_arguments

from jaxops import rms_norm

with_and_without_skip = pytest.mark.parametrize(
    "options", [{"return_sum": True}, {"skip": None}], ids=["skip", "alone"]
)


def test_a_row_keeps_its_mean(implementation):
    x, gamma = np.float32([[1, 7], [-3, -3], [0, 0]]), np.float32([1, 2])
    out = rms_norm(x, gamma, implementation=implementation)
    assert_close(out, np.array([[0.2, 2.8], [-1, -2], [0, 0]]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [30, 2056])
def test_each_dtype_with_gamma_in_that_dtype(implementation, width, dtype):
    arguments = make_arguments((600, width), dtype, weight_dtype=dtype, return_sum=True)
    check_gradients(rms_norm, arguments, implementation)


@with_and_without_skip
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((40,), "float32"),
        sanitized((5, 1), "float32"),
        sanitized((7, 30), "bfloat16"),
        sanitized((3, 5, 128), "bfloat16"),
        sanitized((5, 1001), "float16"),
        sanitized((9, 1032), "bfloat16"),
        ((5, 4096), "float16"),
        sanitized((3, 8192), "bfloat16"),
        sanitized((3, 9000), "float32"),
        ((2101, 384), "float16"),
        ((2101, 768), "bfloat16"),
        # Blocks of several warps take several rows each in the backward pass.
        sanitized((2101, 1032), "float16"),
        sanitized((700, 301), "float32"),
        ((70001, 16), "float32"),
    ],
    ids=str,
)
def test_values_and_gradients(implementation, shape, dtype, options):
    check_gradients(rms_norm, make_arguments(shape, dtype, eps=1e-2, **options), implementation)


def test_so_many_rows_that_each_is_spread_thin(implementation):
    arguments = make_arguments((12000, 1024), "bfloat16", return_sum=True)
    check_forward(rms_norm, arguments, implementation)


@pytest.mark.parametrize("wrt", [["x"], ["skip"], sanitized(["gamma"])], ids=str)
def test_gradients_of_some_inputs(implementation, wrt):
    check_gradients(rms_norm, make_arguments(), implementation, wrt=wrt)


@pytest.mark.parametrize("result", [0, 1], ids=["out", "sum"])
def test_gradients_through_one_result(implementation, result):
    check_gradients(rms_norm, make_arguments(return_sum=True), implementation, through=[result])


def test_the_sum_without_skip_is_x(implementation):
    check_gradients(rms_norm, make_arguments(skip=None, return_sum=1), implementation)


def test_the_sum_is_normalised_before_it_is_rounded(implementation):
    arguments = make_arguments((4, 64), "bfloat16", return_sum=True)
    arguments["skip"][:] = 16
    check_forward(rms_norm, arguments, implementation)


def test_a_sum_past_float16_still_normalises(implementation):
    arguments = make_arguments((4, 64), "float16")
    arguments["x"] = arguments["x"] * np.float16(1000) + np.float16(50000)
    arguments["skip"][:] = 50000
    check_forward(rms_norm, arguments, implementation)


def test_eps_is_inside_the_root(implementation):
    x = np.full((1, 8), 1e-3, np.float32)
    out = rms_norm(x, np.ones(8, np.float32), implementation=implementation)
    assert_close(out, np.full((1, 8), 0.5**0.5))


def test_a_nan_stays_in_its_row(implementation):
    arguments = make_arguments()
    arguments["x"][1, 2, 5] = np.nan
    out = check_forward(rms_norm, arguments, implementation)
    assert np.isnan(out).sum() == out.shape[-1]


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments, axes = make_arguments((251, 512), "float16"), {"x": 0, "skip": 0}
    check_last_of_many(rms_norm, arguments, implementation, count=4194305, axes=axes, result_axes=0)
