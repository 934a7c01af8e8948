"""Activation functions, under the names that configs give them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxops.ops._numerics import widen

_erf_gelu = partial(jax.nn.gelu, approximate=False)
_tanh_gelu = partial(jax.nn.gelu, approximate=True)

ERF_GELUS = ("gelu", "gelu_python")
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(ERF_GELUS, _erf_gelu),
    "gelu_fast": _tanh_gelu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "linear": jax.nn.identity,
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


def activate(name: str, x: jax.Array) -> jax.Array:
    """Applies an activation in at least float32, and rounds once."""
    return ACTIVATIONS[name](widen(x)).astype(x.dtype)
