"""Where, and in what layout, a transformers checkpoint keeps each of our parameters."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Generic

import jax.numpy as jnp
import numpy as np

from jaxops.models._checkpoint.config import C

# A parameter's place in a module, such as ("encoder", "layer", 0, "output", "dense", "kernel").
ParameterPath = tuple[Any, ...]

_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}


def torch_name(path: ParameterPath) -> str:
    *modules, leaf = path
    return ".".join(map(str, [*modules, _LEAF_NAMES.get(leaf, leaf)]))


class Checkpoint(Generic[C]):
    """The tensors under `prefix`, by parameter path. Each family has a subclass with its names."""

    config_class: type[C]
    # How the names begin of the encoder's tensors, if it was saved with a head, and of the heads'.
    encoder_scope: ClassVar[str]
    head_scopes: ClassVar[tuple[str, ...]]

    def __init__(self, config: C, tensors: Mapping[str, Any], prefix: str = "") -> None:
        self.config, self.tensors, self.prefix = config, tensors, prefix

    @property
    def architecture(self) -> str:
        """How transformers' names for the family's classes begin."""
        raise NotImplementedError

    def name_of(self, path: ParameterPath) -> str:
        """The name under which a parameter is saved."""
        raise NotImplementedError

    def __contains__(self, path: ParameterPath) -> bool:
        return self._stored_name(path) in self.tensors

    def has_scope(self, scope: str) -> bool:
        return any(name.startswith(self.prefix + scope) for name in self.tensors)

    def read(self, path: ParameterPath, shape: tuple[int, ...]) -> np.ndarray:
        if path[-1] == "kernel":  # PyTorch orders a kernel's axes the other way round.
            return self._look_up(self._stored_name(path), shape[::-1]).T
        return self._look_up(self._stored_name(path), shape)

    def to_tensors(self, parameters: Mapping[ParameterPath, np.ndarray]) -> dict[str, np.ndarray]:
        """The state dict that transformers expects: the inverse of `read`."""
        return {
            self.name_of(path): np.ascontiguousarray(x.T if path[-1] == "kernel" else x)
            for path, x in parameters.items()
        }

    def _stored_name(self, path: ParameterPath) -> str:
        name = self.name_of(path)
        if name.startswith(self.head_scopes):
            return self.prefix + name
        return self._encoder_prefix + name.removeprefix(self.encoder_scope)

    @functools.cached_property
    def _encoder_prefix(self) -> str:
        return self.prefix + self.encoder_scope * self.has_scope(self.encoder_scope)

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


def _as_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # A PyTorch tensor, which has no NumPy form in bfloat16.
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()
    return np.asarray(tensor)
