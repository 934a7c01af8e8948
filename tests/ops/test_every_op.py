"""The rules that all ops share."""

import jax
import numpy as np
import op_arguments
import pytest
from checks import check_forward, check_gradients, split_arrays
from op_arguments import FLOAT_OPS, OPS

import jaxops


def _op_and_arguments(name):
    return getattr(jaxops, name), getattr(op_arguments, name)()


def _converted(arguments, source, target):
    arrays, attributes = split_arrays(arguments)
    return attributes | jax.tree.map(lambda x: x.astype(target) if x.dtype == source else x, arrays)


@pytest.mark.parametrize("name", OPS)
def test_default_implementation(name):
    check_forward(*_op_and_arguments(name), implementation=None)


@pytest.mark.parametrize("name", OPS)
def test_numpy_int64_and_float64_are_narrowed(implementation, name):
    op, arguments = _op_and_arguments(name)
    arguments = _converted(_converted(arguments, np.int32, np.int64), np.float32, np.float64)
    results = check_forward(op, arguments, implementation)
    assert all(result.itemsize <= 4 for result in jax.tree.leaves(results))


@pytest.mark.parametrize("name", OPS)
def test_x64_mode_widens_no_result(implementation, name):
    op, arguments = _op_and_arguments(name)
    with jax.enable_x64(True):
        results = check_forward(op, _converted(arguments, np.int32, np.int64), implementation)
    assert all(result.itemsize <= 4 for result in jax.tree.leaves(results))


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_the_portable_path_computes_in_float64(name):
    op, arguments = _op_and_arguments(name)
    with jax.enable_x64(True):
        # TensorRT's embedding op rounds its output to float32 whatever its tables hold.
        check = check_forward if op is jaxops.bert_emb_layer_norm else check_gradients
        results = check(op, _converted(arguments, np.float32, np.float64), "xla")
    expected = np.float32 if op is jaxops.bert_emb_layer_norm else np.float64
    assert jax.tree.leaves(results)[0].dtype == expected
