"""Shapes follow the kernels' edges.

A block takes 4 tokens, or 8 from 2048 tokens on or above 1024 channels. The blocks of 8 have
variants for up to 768, 1024 and 2048 channels, and loop over wider rows.
"""

import jax
import numpy as np
import oracles
import pytest
from checks import (
    assert_matches_oracle,
    assert_within,
    check_forward,
    check_last_of_many,
    golden,
    large,
    sanitized,
    split_arrays,
)
from op_arguments import skip_layer_norm_interleaved as make_arguments

from jaxops import deinterleave, interleave, skip_layer_norm_interleaved

FEW_AND_MANY = [5, 2051]


@pytest.mark.parametrize("case", ["hface_small", "hface_large", "mtron_small", "mtron_large"])
def test_matches_tensorrt(implementation, case):
    arguments = golden(f"skip_{case}")
    expected = [arguments.pop(name) for name in ("output", "preln") if name in arguments]
    x = arguments.pop("input")
    results = skip_layer_norm_interleaved(x, **arguments, implementation=implementation)
    for actual, wanted in zip(jax.tree.leaves(results), expected, strict=True):
        assert_within(actual, wanted, 1)


@pytest.mark.parametrize(
    ("shape", "weight_dtype"),
    [
        sanitized((1, 32), "float32"),
        ((13, 768), "float16"),
        sanitized((2, 3, 7, 1024), "float32"),
        ((5, 1056), "float32"),
        ((9, 1536), "float16"),
        sanitized((3, 4128), "float16"),
        ((2047, 96), "float16"),
        ((2048, 96), "float32"),
        sanitized((2051, 32), "float16"),
        ((2051, 768), "float32"),
        ((2051, 1024), "float16"),
        sanitized((2051, 1056), "float32"),
        ((2049, 4128), "float16"),
        # Tiles that would straddle batch entries.
        sanitized((3, 701, 64), "float32"),
        ((70001, 32), "float32"),
        ((70001, 1, 32), "float16"),
    ],
    ids=str,
)
def test_mtron(implementation, shape, weight_dtype):
    arguments = make_arguments(shape, weight_dtype=weight_dtype)
    check_forward(skip_layer_norm_interleaved, arguments, implementation)


@pytest.mark.parametrize(
    "shape", [sanitized((13, 768)), (3, 4128), (2051, 768), (2051, 1536)], ids=str
)
def test_hface(implementation, shape):
    arguments = make_arguments(shape, weight_dtype="float16", q_skip_scale=None)
    check_forward(skip_layer_norm_interleaved, arguments, implementation)


def test_the_widest_row_that_the_kernel_takes(implementation):
    check_forward(skip_layer_norm_interleaved, make_arguments((2, 65536)), implementation)


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_eps_and_weights_of_mixed_dtypes(implementation, tokens):
    arguments = make_arguments((tokens, 64), eps=2.0)
    arguments["gamma"] = arguments["gamma"].astype(np.float16)
    check_forward(skip_layer_norm_interleaved, arguments, implementation)


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_rounds_to_even_and_saturates(implementation, tokens):
    # These scales are exact, and a gamma of 0 leaves beta, so no tie is left to float32 error.
    scales = {"dq_scale_in": 0.5, "dq_scale_skip": 1.0, "q_scale": 0.5, "q_skip_scale": 1.0}
    beta = np.tile(np.float32([1, 3, 5, -1, -3, 255, 1e30, -1e30]), 96)
    arguments = make_arguments((tokens, 768), gamma=np.zeros_like(beta), beta=beta, **scales)
    output, preln = skip_layer_norm_interleaved(**arguments, implementation=implementation)
    expected = np.tile([0, 2, 2, 0, -2, 127, 127, -128], (tokens, 96))
    np.testing.assert_array_equal(oracles.deinterleave(np.asarray(output)), expected)
    np.testing.assert_array_equal(preln, oracles.skip_layer_norm_interleaved(**arguments)[1])


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_constant_rows_give_exactly_beta(implementation, tokens):
    beta = np.full(768, 0.5, np.float32)
    arguments = make_arguments((tokens, 768), beta=beta, dq_scale_in=12.34567, dq_scale_skip=7.7)
    for name in ("x", "skip"):
        arguments[name][:] = arguments[name][:1, :, :1].copy()
        arguments[name][:, 0] = 0
    output, _ = skip_layer_norm_interleaved(**arguments, implementation=implementation)
    np.testing.assert_array_equal(output, 0.5 * arguments["q_scale"])


@pytest.mark.parametrize("tokens", FEW_AND_MANY)
def test_variance_does_not_cancel(implementation, tokens):
    # Every row is (40000, 40001, 40002, 40003), repeated.
    ones = np.ones(768, np.float32)
    scales = {"dq_scale_in": 400.0, "dq_scale_skip": 1.0, "q_scale": 80.0}
    arguments = make_arguments((tokens, 768), gamma=ones, beta=0 * ones, **scales)
    arguments["x"][:] = 100
    arguments["skip"][:] = np.arange(32) % 4
    output, _ = skip_layer_norm_interleaved(**arguments, implementation=implementation)
    np.testing.assert_array_equal(output, np.tile([-107, -36, 36, 107], (24, tokens, 8)))


def test_scales_may_be_traced_by_scan(implementation):
    arrays, scales = split_arrays(make_arguments())
    calibrated = {name: np.float32([scale, 1.37 * scale]) for name, scale in scales.items()}

    def layer(arrays, scales):
        return arrays, skip_layer_norm_interleaved(
            **arrays, **scales, implementation=implementation
        )

    _, (outputs, prelns) = jax.device_get(jax.lax.scan(layer, arrays, calibrated))
    for index, results in enumerate(zip(outputs, prelns, strict=True)):
        scales = {name: values[index] for name, values in calibrated.items()}
        assert_matches_oracle(skip_layer_norm_interleaved, arrays | scales, results)


@pytest.mark.parametrize("shape", [(0, 64), (0, 5, 64), (5, 0)], ids=str)
def test_empty(implementation, shape):
    check_forward(skip_layer_norm_interleaved, make_arguments(shape), implementation)


@large
def test_offsets_past_2_to_the_31(implementation):
    check_last_of_many(
        skip_layer_norm_interleaved,
        make_arguments((251, 1024)),
        implementation,
        count=2097403,
        axes={"x": 1, "skip": 1},
        result_axes=(1, 1),
    )


@pytest.mark.parametrize("shape", [(5, 96), (2, 3, 5, 32), (0, 64)], ids=str)
def test_interleave_and_deinterleave(shape):
    plain = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    assert_within(interleave(plain), oracles.interleave(plain), 0)
    assert_within(deinterleave(oracles.interleave(plain)), plain, 0)
