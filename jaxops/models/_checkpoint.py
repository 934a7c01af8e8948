"""Where a transformers checkpoint keeps each of our parameters."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops.models._config import DebertaConfig

M = TypeVar("M", bound=nnx.Module)

_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias"}

_V1_NAMES = {
    "query_proj.bias": "q_bias",
    "value_proj.bias": "v_bias",
    "pos_key_proj.weight": "pos_proj.weight",
    "pos_query_proj.weight": "pos_q_proj.weight",
    "pos_query_proj.bias": "pos_q_proj.bias",
}
# The rows of v1's `in_proj.weight` are ordered [heads, these three, head_dim].
_V1_IN_PROJ = ("query_proj.weight", "key_proj.weight", "value_proj.weight")


def restore(
    build: Callable[..., M],
    config: DebertaConfig,
    tensors: Mapping[str, Any],
    prefix: str,
    rngs: nnx.Rngs,
) -> M:
    """`build(rngs=rngs)` in eval mode, with the tensors under `prefix` for its parameters."""
    # Built without values, since every one of them is about to be replaced.
    module = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param):
            tensor = _parameter(config, tensors, prefix, path, node.shape)
            node.set_value(jnp.asarray(tensor, node.dtype))
        elif isinstance(node, nnx.Dropout):
            node.rngs = rngs.dropout.fork()
    module.eval()
    return module


def _parameter(
    config: DebertaConfig,
    tensors: Mapping[str, Any],
    prefix: str,
    path: tuple[Any, ...],
    shape: tuple[int, ...],
) -> np.ndarray:
    *parents, owner, leaf = path
    scope = prefix + "".join(f"{parent}." for parent in parents)
    name = f"{owner}.{_LEAF_NAMES[leaf]}"
    if leaf == "kernel":  # PyTorch stores [outputs, inputs].
        return _read(config, tensors, scope, name, shape[::-1]).T
    return _read(config, tensors, scope, name, shape)


def _read(
    config: DebertaConfig, tensors: Mapping[str, Any], scope: str, name: str, shape: tuple[int, ...]
) -> np.ndarray:
    """The tensor that v2 calls `name`, wherever this checkpoint's version keeps it."""
    if not config.is_v1:
        return _look_up(tensors, scope + name, shape)
    if name not in _V1_IN_PROJ:
        return _look_up(tensors, scope + _V1_NAMES.get(name, name), shape)
    outputs, inputs = shape
    fused = _look_up(tensors, scope + "in_proj.weight", (3 * outputs, inputs))
    by_head = fused.reshape(config.num_attention_heads, 3, config.head_dim, inputs)
    return by_head[:, _V1_IN_PROJ.index(name)].reshape(shape)


def _look_up(tensors: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name not in tensors:
        raise ValueError(
            f"The checkpoint has no tensor {name!r}. Check the prefix and the config: "
            f"its first tensors are {list(tensors)[:3]}."
        )
    tensor = np.asarray(tensors[name])
    if tensor.shape != shape:
        raise ValueError(
            f"The config gives {name!r} the shape {shape}, but the checkpoint has {tensor.shape}."
        )
    return tensor
