"""Where, and in what layout, a transformers checkpoint keeps each of our parameters."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.models._deberta.config import DebertaConfig

# A parameter's place in a module, such as ("encoder", "layer", 0, "output", "dense", "kernel").
ParameterPath = tuple[Any, ...]

_ENCODER = "deberta."
_HEADS = ("pooler.", "classifier.", "qa_outputs.", "cls.")
_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}

_V1_NAMES = {
    "query_proj.bias": "q_bias",
    "value_proj.bias": "v_bias",
    "pos_key_proj.weight": "pos_proj.weight",
    "pos_query_proj.weight": "pos_q_proj.weight",
    "pos_query_proj.bias": "pos_q_proj.bias",
}
# The rows of v1's `in_proj.weight` are ordered [heads, these three, head_dim].
_V1_IN_PROJ = ("query_proj", "key_proj", "value_proj")

_LEGACY_LM_HEAD, _LM_HEAD = "cls.predictions.", "lm_predictions.lm_head."


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The tensors under `prefix`, read by parameter path."""

    config: DebertaConfig
    tensors: Mapping[str, Any]
    prefix: str = ""

    def __contains__(self, path: ParameterPath) -> bool:
        return self._name(path) in self.tensors

    def read(self, path: ParameterPath, shape: tuple[int, ...]) -> np.ndarray:
        name, config = self._name(path), self.config
        if _is_in_proj(config, path):
            inputs, outputs = shape
            fused = self._look_up(name, (3 * outputs, inputs))
            by_head = fused.reshape(config.num_attention_heads, 3, config.head_dim, inputs)
            return by_head[:, _V1_IN_PROJ.index(path[-2])].reshape(outputs, inputs).T
        if path[-1] == "kernel":  # PyTorch orders a kernel's axes the other way round.
            return self._look_up(name, shape[::-1]).T
        return self._look_up(name, shape)

    def _name(self, path: ParameterPath) -> str:
        name = _tensor_name(self.config, path, legacy=self._has_legacy_lm_head)
        if name.startswith((*_HEADS, _LM_HEAD)):
            return self.prefix + name
        return self._encoder_prefix + name.removeprefix(_ENCODER)

    @functools.cached_property
    def _encoder_prefix(self) -> str:
        return self.prefix + (_ENCODER if self._has(_ENCODER) else "")

    @functools.cached_property
    def _has_legacy_lm_head(self) -> bool:
        return self._has(_LEGACY_LM_HEAD) and (self.config.legacy or not self._has(_LM_HEAD))

    def _has(self, scope: str) -> bool:
        return any(name.startswith(self.prefix + scope) for name in self.tensors)

    def _look_up(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self.tensors:
            raise ValueError(
                f"The checkpoint has no tensor {name!r}. Check the prefix and the config: "
                f"its first tensors are {list(itertools.islice(self.tensors, 3))}."
            )
        tensor = _as_numpy(self.tensors[name])
        if tensor.shape != shape:
            raise ValueError(
                f"The config gives {name!r} the shape {shape}, but the checkpoint has "
                f"{tensor.shape}."
            )
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise TypeError(
                f"The checkpoint's {name!r} must hold floats, but has dtype {tensor.dtype}. "
                "Quantised checkpoints are not supported."
            )
        return tensor


def to_tensors(
    config: DebertaConfig, parameters: Mapping[ParameterPath, np.ndarray]
) -> dict[str, np.ndarray]:
    """The state dict that transformers expects: the inverse of `Checkpoint.read`."""
    tensors = {}
    for path, parameter in parameters.items():
        if _is_in_proj(config, path):
            kernels = [parameters[*path[:-2], name, "kernel"] for name in _V1_IN_PROJ]
            by_head = [k.T.reshape(config.num_attention_heads, -1, len(k)) for k in kernels]
            tensor = np.stack(by_head, axis=1).reshape(-1, len(parameter))
        else:
            tensor = parameter.T if path[-1] == "kernel" else parameter
        tensors[_tensor_name(config, path, legacy=config.legacy)] = np.ascontiguousarray(tensor)
    return tensors


def _tensor_name(config: DebertaConfig, path: ParameterPath, *, legacy: bool) -> str:
    *parents, owner, leaf = path
    name = f"{owner}.{_LEAF_NAMES.get(leaf, leaf)}"
    if config.is_v1:
        name = "in_proj.weight" if _is_in_proj(config, path) else _V1_NAMES.get(name, name)
    name = "".join(f"{parent}." for parent in parents) + name
    if name.startswith(_LEGACY_LM_HEAD) and not legacy:
        return _LM_HEAD + name.removeprefix(_LEGACY_LM_HEAD).removeprefix("transform.")
    return name


def _is_in_proj(config: DebertaConfig, path: ParameterPath) -> bool:
    return config.is_v1 and path[-2] in _V1_IN_PROJ and path[-1] == "kernel"


def _as_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # A PyTorch tensor, which has no NumPy form in bfloat16.
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()
    return np.asarray(tensor)
