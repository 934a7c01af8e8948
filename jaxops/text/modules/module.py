"""What every module of a pipeline can do: load, save, and be called."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._checkpoint.known_settings import check_settings, settings_in
from jaxops._checkpoint.source import CONFIG
from jaxops._checkpoint.tensors import as_numpy
from jaxops._checkpoint.weights import PICKLE, SAFETENSORS, tensors_in
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.selection import Pick
from jaxops.core.call import Implementation

# sentence-transformers' names for what passes from one module to the next.
TOKENS, SENTENCE, SCORES = "token_embeddings", "sentence_embedding", "scores"
# A masked LM's, which pass as `WordLogits`.
WORD_LOGITS = "the logits of words"
# A causal LM's, for the token that would follow each text.
NEXT_LOGITS = "causal_logits"
LIBRARY = "sentence_transformers."


@dataclasses.dataclass(frozen=True)
class Context:
    """What a module may need besides the one before's result. `prompt_lengths` is `[rows, N]`."""

    batch: Batch
    prompt_lengths: jax.Array | None
    mode: DropoutMode
    implementation: Implementation


@dataclasses.dataclass(frozen=True)
class Folder:
    """One module's files, among all of a checkpoint's."""

    files: Mapping[str, bytes]
    path: str

    def config(self, *, is_optional: bool = False, **known: Any) -> dict[str, Any]:
        """`known` are the keywords of `check_settings`."""
        name = f"{self.path}/{CONFIG}"
        if name not in self.files and not is_optional:
            raise FileNotFoundError(f"modules.json lists {self.path!r}, but there is no {name}.")
        check_settings(name, fields := settings_in(self.files, name), **known)
        return fields

    def parameters(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, nnx.Param]:
        """The stored tensors, which must be just these."""
        names = (f"{self.path}/{SAFETENSORS}", f"{self.path}/{PICKLE}")
        if not (name := next(filter(self.files.__contains__, names), None)):
            raise FileNotFoundError(
                f"modules.json lists {self.path!r}, but there is no {names[0]}."
            )
        tensors = {key: as_numpy(x) for key, x in tensors_in(name, self.files[name]).items()}
        if (stored := {key: x.shape for key, x in tensors.items()}) != shapes:
            raise ValueError(f"{name} must hold {shapes} to fit the pipeline, but holds {stored}.")
        return {key: nnx.Param(jnp.asarray(x.astype(np.float32))) for key, x in tensors.items()}


class Module(nnx.Module):
    """`Module(folder, width)` loads one whose input vectors have that width.

    Attributes:
        takes, gives: the names of its input and its result. All but `TOKENS` are for each text.
        width: of its result.
        package: where in sentence-transformers the most versions of it find the module.
    """

    takes = gives = SENTENCE
    package = "models"

    def __init__(self, folder: Folder, width: int) -> None:
        self.width = width

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        raise NotImplementedError

    @property
    def pick(self) -> Pick | None:
        """Its pooling, if it reads just one token of each text."""
        return None

    @classmethod
    def saved_type(cls) -> str:
        """As modules.json has it."""
        return f"{LIBRARY}{cls.package}.{cls.__name__}"

    def config(self) -> dict[str, Any]:
        """The fields of its config.json."""
        raise NotImplementedError

    def tensors(self) -> dict[str, nnx.Param]:
        """Its parameters, by their stored names."""
        return {}

    def _read_names(self, fields: Mapping[str, Any]) -> None:
        self.takes = fields.get("module_input_name") or SENTENCE
        self.gives = fields.get("module_output_name") or self.takes

    def _names(self) -> dict[str, str]:
        """Only if they are unusual, since older versions of the library do not know them."""
        names = {"module_input_name": self.takes, "module_output_name": self.gives}
        return {} if self.takes == self.gives == SENTENCE else names
