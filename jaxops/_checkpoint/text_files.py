"""The files beside a model's weights that say how to tokenise and pool its texts."""

import dataclasses
import weakref
from collections.abc import Mapping, MutableMapping
from pathlib import PurePosixPath
from typing import Any, ClassVar, Self

from jaxops._checkpoint.source import CONFIG, Source, parse_json
from jaxops._checkpoint.weights import PICKLE, SAFETENSORS

# A tokenizer has at least one of these. The first are the least likely to hold settings too.
VOCABULARIES = (
    *("spm.model", "sentencepiece.bpe.model", "spiece.model", "tokenizer.model"),
    *("vocab.txt", "vocab.json", "tokenizer.json"),
)
TOKENIZER = (
    *VOCABULARIES,
    "merges.txt",
    "bpe.codes",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
MODULES = "modules.json"
PIPELINE_SETTINGS = "config_sentence_transformers.json"
# sentence-transformers takes the first of these that is there and not empty.
ENCODER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
COLBERT_SETTINGS = "artifact.metadata"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TextFiles:
    """Their contents by relative path, so that a model can be saved whatever became of its source.

    They are static data of the model's pytree, which must match that of a like model. So they
    compare equal unless both have a vocabulary and the two differ.
    """

    contents: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    # The name and the commit of the model's source, which an adapter refers to.
    origin: tuple[str | None, str | None] = (None, None)
    # Whether the model's vocabulary is no longer that source's.
    is_resized: bool = False

    @classmethod
    def read(cls, source: Source, base: Source, *, tokenizer_only: bool) -> Self:
        """An adapter's `source` may leave these to its `base`."""
        if source is not base and not any(map(source.get, VOCABULARIES)):
            source = base

        def present(*names: str) -> dict[str, bytes]:
            return {name: file.read_bytes() for name in names if (file := source.get(name))}

        contents = present(*TOKENIZER)
        if not tokenizer_only and (modules := present(MODULES)):
            contents |= modules | present(PIPELINE_SETTINGS, *ENCODER_SETTINGS)
            for folder in filter(None, (path for _, path in read_modules(modules[MODULES]))):
                contents |= present(f"{folder}/{CONFIG}")
                contents |= present(f"{folder}/{SAFETENSORS}") or present(f"{folder}/{PICKLE}")
        return cls(contents, base.origin)

    def complete(self) -> Mapping[str, bytes]:
        return self.contents

    @property
    def vocabulary(self) -> tuple[str, bytes] | None:
        return next(((n, self.contents[n]) for n in VOCABULARIES if n in self.contents), None)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TextFiles):
            return NotImplemented
        ours, theirs = self.vocabulary, other.vocabulary
        return not ours or not theirs or ours[0] != theirs[0] or ours == theirs

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"TextFiles({', '.join(self.contents)})"


class OwnTextFiles:
    """The attribute for a model's `TextFiles`, which after its first value only `give` changes.

    `nnx.jit` writes back the static data of the first like model that it traced.
    """

    _of_model: ClassVar[MutableMapping[Any, TextFiles]] = weakref.WeakKeyDictionary()

    @classmethod
    def give(cls, encoder: Any, files: TextFiles) -> None:
        cls._of_model[encoder] = files
        encoder._text_files = files

    def __get__(self, encoder: Any, owner: type) -> Any:
        return self if encoder is None else vars(encoder)["_text_files"]

    def __set__(self, encoder: Any, files: TextFiles) -> None:
        vars(encoder)["_text_files"] = self._of_model.setdefault(encoder, files)


def read_modules(contents: bytes) -> list[tuple[str, str]]:
    """The type and the folder of each module that a modules.json lists."""
    modules = []
    for module in parse_json(MODULES, contents, list):
        path = module.get("path") if isinstance(module, dict) else None
        if not isinstance(path, str) or "\\" in path or {"/", ".."} & {*PurePosixPath(path).parts}:
            raise ValueError(f"{MODULES} must give paths inside its folder, but has {path!r}.")
        modules.append((str(module.get("type")), "" if path == "." else path))
    return modules
