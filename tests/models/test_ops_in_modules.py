"""The ops inside a user's own Flax modules."""

import flax.linen as nn
import jax
import numpy as np
import op_arguments
import pytest
from checks import assert_matches_oracle, split_arrays
from flax import nnx

import jaxops


def _parameters_and_call(name, implementation):
    """An op's float32 arrays, and the op as a function of them alone."""
    op, arguments = getattr(jaxops, name), getattr(op_arguments, name)()
    arrays, _ = split_arrays(arguments)
    parameters = {key: x for key, x in arrays.items() if jax.tree.leaves(x)[0].dtype == np.float32}
    return parameters, lambda given: op(**arguments | given, implementation=implementation)


@pytest.mark.parametrize("name", op_arguments.OPS)
def test_inside_an_nnx_module(implementation, name):
    parameters, call = _parameters_and_call(name, implementation)

    class Module(nnx.Module):
        def __init__(self):
            self.weights = nnx.data(
                jax.tree.map(lambda x: nnx.Param(jax.device_put(x)), parameters)
            )

        def __call__(self):
            return call(self.weights)

    results = nnx.jit(lambda module: module())(Module())
    assert_matches_oracle(getattr(jaxops, name), getattr(op_arguments, name)(), results)


@pytest.mark.parametrize("name", op_arguments.OPS)
def test_inside_a_linen_module(implementation, name):
    parameters, call = _parameters_and_call(name, implementation)

    class Module(nn.Module):
        @nn.compact
        def __call__(self):
            return call(self.param("weights", lambda _: parameters))

    results = jax.jit(Module().apply)({"params": {"weights": parameters}})
    assert_matches_oracle(getattr(jaxops, name), getattr(op_arguments, name)(), results)
