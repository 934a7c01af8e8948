"""Activation functions, under the names that configs give them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxops.ops._gemm.gated import GATES, erf_gelu, tanh_gelu
from jaxops.ops._numerics import widen

ERF_GELUS = ("gelu", "gelu_python")
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(ERF_GELUS, erf_gelu),
    "gelu_fast": tanh_gelu,
    "gelu_new": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "linear": jax.nn.identity,
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}
_TORCH_CLASSES = {
    "Identity": "linear",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Mish": "mish",
}


def of_torch(name: str) -> str:
    """The key of `ACTIVATIONS` for a class of torch, such as "torch.nn.modules.activation.Tanh"."""
    module, _, class_name = str(name).rpartition(".")
    if class_name not in _TORCH_CLASSES or module.partition(".")[0] not in ("", "torch"):
        raise ValueError(
            f"The activation {name!r} is not one of torch's {', '.join(_TORCH_CLASSES)}."
        )
    return _TORCH_CLASSES[class_name]


def gate_of(name: str) -> int | None:
    """The activation's number in the gated GEMMs, if they have it."""
    return GATES.index(ACTIVATIONS[name]) if ACTIVATIONS[name] in GATES else None


def activate(name: str, x: jax.Array) -> jax.Array:
    """Applies an activation in at least float32, and rounds once."""
    return ACTIVATIONS[name](widen(x)).astype(x.dtype)
