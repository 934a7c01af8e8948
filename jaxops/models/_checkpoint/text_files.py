"""The files beside a model's weights that say how to tokenise and pool its texts."""

import dataclasses
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Self

from jaxops.models._checkpoint.source import CONFIG, Source, parse_json
from jaxops.models._checkpoint.weights import PICKLE, SAFETENSORS

# A tokenizer has at least one of these. The first are the least likely to hold settings too.
VOCABULARIES = ("spm.model", "sentencepiece.bpe.model", "vocab.txt", "vocab.json", "tokenizer.json")
TOKENIZER = (
    *VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
_MODULES = "modules.json"
_SENTENCE_TRANSFORMERS = ("config_sentence_transformers.json", "sentence_bert_config.json")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TextFiles:
    """Their contents by relative path, so that a model can be saved whatever became of its source.

    They are static data of the model's pytree, which must match that of a like model. So they
    compare equal unless both have a vocabulary and the two differ.
    """

    contents: Mapping[str, bytes] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, source: Source, *, tokenizer_only: bool) -> Self:
        def present(*names: str) -> dict[str, bytes]:
            return {name: file.read_bytes() for name in names if (file := source.get(name))}

        contents = present(*TOKENIZER)
        if not tokenizer_only and (modules := present(_MODULES)):
            contents |= modules | present(*_SENTENCE_TRANSFORMERS)
            for folder in _module_folders(modules[_MODULES]):
                contents |= present(f"{folder}/{CONFIG}")
                contents |= present(f"{folder}/{SAFETENSORS}") or present(f"{folder}/{PICKLE}")
        return cls(contents)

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


def _module_folders(modules: bytes) -> list[str]:
    paths = [
        module.get("path") if isinstance(module, dict) else None
        for module in parse_json(_MODULES, modules, list)
    ]
    for path in paths:
        if not isinstance(path, str) or "\\" in path or {"/", ".."} & {*PurePosixPath(path).parts}:
            raise ValueError(f"{_MODULES} must give paths inside its folder, but has {path!r}.")
    return [path for path in paths if path and path != "."]
