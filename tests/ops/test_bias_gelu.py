"""Threads take whole vectors if the width is a multiple of 8.

Launches change at 64 and 512 rows, and at 2^17 and 2^19 elements.
"""

import numpy as np
import pytest
from checks import check_forward, check_gradients, check_last_of_many, large, sanitized
from op_arguments import bias_gelu as make_arguments

from jaxops import bias_gelu


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype"),
    [
        sanitized((2, 7, 1032), "bfloat16", "bfloat16"),
        sanitized((61, 72), "float16", "float32"),
        sanitized((131, 72), "bfloat16", "bfloat16"),
        sanitized((5, 131), "float16", "float32"),
        sanitized((40,), "float32", "float32"),
        sanitized((515, 1032), "float16", "float32"),
        sanitized((515, 35), "bfloat16", "bfloat16"),
        ((300, 40), "float32", "float32"),
        ((9, 3072), "float16", "float16"),
        ((70001, 8), "bfloat16", "float32"),
        ((0, 16), "float32", "float32"),
    ],
    ids=str,
)
def test_results_and_gradients(implementation, shape, dtype, weight_dtype):
    check_gradients(
        bias_gelu, make_arguments(shape, dtype, weight_dtype=weight_dtype), implementation
    )


def test_without_a_bias_across_the_whole_curve(implementation):
    x = np.concatenate([np.linspace(-12, 12, 4092), [-1e30, -6e4, 6e4, 1e30]]).astype(np.float32)
    check_gradients(bias_gelu, {"x": x}, implementation)


@pytest.mark.parametrize("name", ["x", "bias"])
def test_gradient_of_one_input(implementation, name):
    check_gradients(bias_gelu, make_arguments((30, 64)), implementation, wrt=[name])


def test_is_the_erf_form_and_not_the_tanh_form(implementation):
    out = check_forward(bias_gelu, {"x": np.float32([-3.0, 2.0])}, implementation)
    np.testing.assert_allclose(out, [-0.0040497, 1.9544997], atol=2e-6)


@large
def test_offsets_past_2_to_the_31(implementation):
    arguments = make_arguments((3, 512), "float16")
    check_last_of_many(
        bias_gelu, arguments, implementation, count=4194305, axes={"x": 0}, result_axes=0
    )
