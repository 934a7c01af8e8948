"""A stack of layers as one op. Its GEMMs take tiles of 32 to 128 rows and 16 to 64 columns."""

import numpy as np
import pytest
import stack_oracle
from checks import sanitized

from jaxops.ops._layer_stack import layer_stack

BERT = ("is_post_norm", "biases", "betas")
MPNET = (*BERT, "distance_bias", "key_segments")
GTE = (*BERT, "rotation", "is_gated", "second")
MODERNBERT = ("betas", "rotation", "local_rotation", "is_gated")
LLAMA = ("norms_input", "key", "value", "rotation", "is_gated", "second", "is_causal")
QWEN = (*LLAMA, "head_gammas")
GEMMA = (*LLAMA[:-1], "head_gammas", "output_gammas", "local_rotation")
LOCAL = {"local_layers": 0b10, "window": 9}

CASES = [
    sanitized((1, 1, 32), (1, 1, 32), 32, "float16", BERT, {"layers": 1, "activation": 4}),
    sanitized((3, 11, 96), (3, 3, 32), 160, "float16", (*MPNET, "packed"), {}),
    sanitized((1, 150, 160), (2, 2, 64), 96, "float16", (*GTE, "packed"), {"activation": 3}),
    sanitized((2, 35, 64), (2, 2, 32), 224, "bfloat16", (*MODERNBERT, "packed"), LOCAL),
    sanitized((1, 47, 224), (6, 2, 128), 352, "float16", (*QWEN, "biases", "packed"), LOCAL),
    sanitized((1, 130, 96), (3, 1, 256), 64, "float16", GEMMA, LOCAL | {"activation": 2}),
    sanitized((1, 512, 64), (2, 1, 64), 1056, "float16", (*LLAMA, "packed"), {"activation": 0}),
    ((1, 500, 384), (12, 12, 32), 1536, "float16", MPNET, {"layers": 1}),
    ((1, 32, 384), (12, 12, 32), 1536, "bfloat16", BERT, {}),
    ((1, 128, 768), (12, 12, 64), 3072, "float16", BERT, {}),
    ((1, 256, 768), (12, 12, 64), 1152, "bfloat16", (*MODERNBERT, "packed"), LOCAL),
    ((1, 32, 1024), (16, 8, 128), 3072, "bfloat16", QWEN, {"activation": 3}),
    ((1, 70, 2048), (4, 2, 64), 8192, "float16", LLAMA, {"layers": 1, "eps": 0.5}),
]


def check(arguments, implementation):
    out = np.asarray(layer_stack(**arguments, implementation=implementation)["out"])
    expected = stack_oracle.layer_stack(**arguments)
    tolerance = layer_stack.spec.tolerances[out.dtype.name]
    np.testing.assert_allclose(out.astype(float), expected, tolerance, tolerance, strict=True)
    return out


@pytest.mark.parametrize(("shape", "heads", "inner", "dtype", "features", "options"), CASES)
def test_values(hopper_implementation, shape, heads, inner, dtype, features, options):
    arguments = stack_oracle.arguments(shape, heads, inner, dtype, *features, **options)
    check(arguments, hopper_implementation)


def test_padding_may_hold_anything(hopper_implementation):
    arguments = stack_oracle.arguments((1, 70, 64), (2, 2, 32), 64, "float16", *BERT, "packed")
    expected, is_real = check(arguments, hopper_implementation), arguments["segments"] != 0
    arguments["x"][~is_real] = np.nan
    out = layer_stack(**arguments, implementation=hopper_implementation)["out"]
    np.testing.assert_array_equal(np.asarray(out)[is_real], expected[is_real])
