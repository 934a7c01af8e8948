"""Where, and in what layout, a transformers checkpoint keeps each of our parameters."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic

import jax.numpy as jnp
import numpy as np

from jaxops._checkpoint.config import C, check_class

# A parameter's place in a module, such as ("encoder", "layer", 0, "output", "dense", "kernel").
ParameterPath = tuple[Any, ...]

_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_OLD_SPELLINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_STRIP = 64  # columns
_BUFFERS = re.compile(r"embeddings\.(position|token_type)_ids$")


def torch_name(path: ParameterPath) -> str:
    *modules, leaf = path
    return ".".join(map(str, [*modules, _LEAF_NAMES.get(leaf, leaf)]))


class Checkpoint(Generic[C]):
    """The tensors under `prefix`, by parameter path. Each family has a subclass with its names."""

    config_class: type[C]
    # The table of words within the encoder, and a masked LM's decoder and its bias.
    words: ClassVar[ParameterPath] = ("embeddings", "word_embeddings", "embedding")
    decoder: ClassVar[ParameterPath] = ("cls", "predictions", "decoder")
    decoder_bias: ClassVar[ParameterPath] = ("cls", "predictions", "bias")

    # The list of layers within the encoder, and a norm that each of them has.
    layers: ClassVar[ParameterPath] = ("encoder", "layer")
    layer_norm: ClassVar[ParameterPath] = ("output", "LayerNorm")
    # The projections that LoRA adapts by default.
    lora_targets: ClassVar[tuple[str, ...]] = ("query", "value")

    # How names begin: transformers' for the family's classes, the encoder's if it was saved with a
    # head, those of fine-tuned heads, and those of the heads that pretraining leaves behind.
    architecture: str
    encoder_scope: str
    task_scopes: tuple[str, ...]
    pretraining_scopes: tuple[str, ...]

    def __init__(self, config: C, tensors: Mapping[str, Any], prefix: str = "") -> None:
        check_class(config, self.config_class)
        self.config, self.tensors, self.prefix = config, tensors, prefix
        self._read: set[str] = set()
        self._accounted_for: set[str] = set()

    def name_of(self, path: ParameterPath) -> str:
        """The name under which a parameter is saved."""
        raise NotImplementedError

    def is_harmless(self, name: str) -> bool:
        """Whether transformers too would leave this tensor unread."""
        return bool(_BUFFERS.search(name))

    def __contains__(self, path: ParameterPath) -> bool:
        return self._find(path) is not None

    def has_scope(self, *scopes: str) -> bool:
        starts = tuple(self.prefix + scope for scope in scopes)
        return any(name.startswith(starts) for name in self.tensors)

    def read(self, path: ParameterPath, shape: tuple[int, ...]) -> np.ndarray:
        if (name := self._find(path)) is None:
            raise ValueError(
                f"The checkpoint has no tensor {self.stored_name(self.name_of(path))!r}. Check the "
                "prefix and the config: its first tensors are "
                f"{list(itertools.islice(self.tensors, 3))}."
            )
        if path[-len(self.words) :] != self.words:  # Those may lie among an unused head's tensors.
            self._read.add(name)
        self.skip([path])
        if path[-1] == "kernel":  # PyTorch orders a kernel's axes the other way round.
            return self._checked(name, shape[::-1]).T
        return self._checked(name, shape)

    def to_tensors(self, parameters: Mapping[ParameterPath, np.ndarray]) -> dict[str, np.ndarray]:
        """The state dict that transformers expects: the inverse of `read`."""
        tensors = {
            self.name_of(path): _transposed(x) if path[-1] == "kernel" else np.ascontiguousarray(x)
            for path, x in parameters.items()
        }
        # An untied decoder has the bias under its own name too.
        if (*self.decoder, "kernel") in parameters and self.decoder_bias in parameters:
            tensors[self.name_of((*self.decoder, "bias"))] = parameters[self.decoder_bias]
        return tensors

    def skip(self, paths: Iterable[ParameterPath]) -> None:
        """Notes that nothing more is wanted of these parameters' tensors."""
        self._accounted_for.update(name for path in paths for name in self._spellings(path))

    def take(self, name: str) -> Any:
        """A tensor that is no parameter of the model, if there is one of that name."""
        self._accounted_for.add(name)
        return self.tensors.get(name)

    def unused(self, *, wants_head: bool) -> list[str]:
        """The tensors that have not been read, and might have mattered."""
        heads = self.pretraining_scopes + (() if wants_head else self.task_scopes)
        scopes = (self.prefix + scope for scope in heads)
        others = tuple(s for s in scopes if not any(name.startswith(s) for name in self._read))
        return [
            name
            for name in self.tensors
            if name.startswith(self.prefix) and not name.startswith(others)
            if name not in self._accounted_for and not self.is_harmless(name)
        ]

    @property
    def label_count(self) -> int | None:
        """The outputs of the stored classifier, if there is one."""
        name = self._find(("classifier", "kernel"))
        shape: tuple[int, ...] = np.shape(self.tensors[name]) if name else ()
        return shape[0] if len(shape) == 2 else None

    @property
    def has_own_decoder(self) -> bool:
        """Whether a masked LM's decoder is stored, and differs from the table of words."""
        decoder, words = self._find((*self.decoder, "kernel")), self._find(self.words)
        if decoder is None or words is None:
            return False
        return not np.array_equal(as_numpy(self.tensors[decoder]), as_numpy(self.tensors[words]))

    @property
    def dtype(self) -> np.dtype:
        """That of the table of words, if a model can compute in it, and otherwise float32."""
        name = self._find(self.words)
        kind = str(self.tensors[name].dtype).removeprefix("torch.") if name else ""
        return jnp.dtype(kind if kind in ("float16", "bfloat16") else "float32")

    def _find(self, path: ParameterPath) -> str | None:
        return next((name for name in self._spellings(path) if name in self.tensors), None)

    def _spellings(self, path: ParameterPath) -> Iterator[str]:
        # Of two tied tensors a file may hold either. Where it has both, the decoder's bias counts.
        paths = [path]
        if path == self.decoder_bias:
            paths.insert(0, (*self.decoder, "bias"))
        elif path[-len(self.words) :] == self.words and self.config.tie_word_embeddings:
            paths.append((*self.decoder, "kernel"))
        for name in map(self.stored_name, map(self.name_of, paths)):
            yield name
            yield from (name.replace(a, b) for a, b in _OLD_SPELLINGS.items() if name.endswith(a))

    def stored_name(self, name: str) -> str:
        if name.startswith(self.task_scopes + self.pretraining_scopes):
            return self.prefix + name
        return self._encoder_prefix + name.removeprefix(self.encoder_scope)

    @functools.cached_property
    def _encoder_prefix(self) -> str:
        return self.prefix + self.encoder_scope * self.has_scope(self.encoder_scope)

    def _checked(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = as_numpy(self.tensors[name])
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


def _transposed(array: np.ndarray) -> np.ndarray:
    """A copy in C's order. In strips that fit the cache, that is several times as fast."""
    copy = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), _STRIP):
        copy[..., start : start + _STRIP] = array[start : start + _STRIP].T
    return copy


def as_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # A PyTorch tensor, which has no NumPy form in bfloat16.
        tensor = tensor.detach().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()
    return np.asarray(tensor)
