"""The files beside a model's weights that say how to tokenise and pool its texts."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple, Self

from jaxops._checkpoint.source import CONFIG, Source, parse_json
from jaxops._checkpoint.weights import PICKLE, SAFETENSORS

_DEFINITION, _TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
# A tokenizer has at least one of these. The first are the least likely to hold settings too.
VOCABULARIES = (
    *("spm.model", "sentencepiece.bpe.model", "spiece.model", "tokenizer.model"),
    *("vocab.txt", "vocab.json", _DEFINITION),
)
CHAT_TEMPLATE = "chat_template.jinja"
_MERGES = ("merges.txt", "bpe.codes")
TOKENIZER = (
    *VOCABULARIES,
    *_MERGES,
    *("added_tokens.json", "special_tokens_map.json", CHAT_TEMPLATE, "chat_template.json"),
    _TOKENIZER_SETTINGS,
)
MODULES = "modules.json"
PIPELINE_SETTINGS = "config_sentence_transformers.json"
# sentence-transformers takes the first of these that is there and not empty.
ENCODER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
COLBERT_SETTINGS = "artifact.metadata"
PIPELINE = (MODULES, PIPELINE_SETTINGS, *ENCODER_SETTINGS, COLBERT_SETTINGS)
MODULE_FILES = (CONFIG, SAFETENSORS, PICKLE)
# Saved in place of a file that is unknown. It is not JSON, so no library takes it for the file.
PLACEHOLDER = (
    b"The model was loaded without the Hugging Face Hub, and this file was not in the cache.\n"
    b"Replace it with that of the original checkpoint, or delete it if that has none.\n"
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TextFiles:
    """Their contents by relative path, so that a model can be saved whatever became of its source.

    They are static data of the model's pytree. JAX compares that at each call, so it goes by a
    digest of all the fields.
    """

    contents: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    # The name and the commit of the model's source, which an adapter refers to.
    origin: tuple[str | None, str | None] = (None, None)
    # Of the parameters and the tokenizer as they were loaded, to tell whether they have changed.
    checksums: tuple[int, ...] = ()
    tokenizer_digest: str | None = None
    # Files that the source has or may have, but which could not be had.
    unknown: tuple[str, ...] = ()
    # Whether the source says that it is a causal LM, which decides how a bare folder is run.
    is_causal_lm: bool = False
    # Whether the vocabulary is no longer the source's, and whether the weights include an adapter.
    is_resized: bool = False
    is_merged: bool = False
    # Whether saving writes this tokenizer even over one that the user may have changed.
    is_final: bool = False

    @classmethod
    def read(cls, source: Source, base: Source, pipelines: Collection[Source]) -> Self:
        """As if the encoder lay at the top of its folder.

        An adapter's `source` may leave the tokenizer to its `base`. The pipeline is that of the
        first of `pipelines` that has one.
        """
        tokenizer = _read_tokenizer(encoder_source(source))
        if base is not source and not tokenizer.unknown and not _has_vocabulary(tokenizer.contents):
            tokenizer = _read_tokenizer(encoder_source(base))
        pipeline = _Part({}, [])
        for each in pipelines:
            found = _read_pipeline(each)
            pipeline = _Part(found.contents | pipeline.contents, found.unknown)
            if found.unknown or MODULES in found.contents:
                break
        unknown = (*tokenizer.unknown, *pipeline.unknown)
        contents, as_loaded = tokenizer.contents | pipeline.contents, digest(tokenizer.contents)
        return cls(contents, base.origin, tokenizer_digest=as_loaded, unknown=unknown)

    def complete(self) -> Mapping[str, bytes]:
        """The contents, for those whose results would be wrong without one of the files."""
        if self.unknown:
            raise FileNotFoundError(
                f"Results depend on {', '.join(self.unknown)}, which could not be fetched for "
                f"{self.origin[0] or 'the model'} and which the cache does not rule out. Load the "
                "model once while the Hub can be reached, or from a folder with all its files. In "
                "a folder that was saved without them, replace each with the original's, or delete "
                "it if that has none."
            )
        return self.contents

    @property
    def tokenizer(self) -> dict[str, bytes]:
        return {name: data for name, data in self.contents.items() if name in TOKENIZER}

    @property
    def vocabulary(self) -> tuple[str, bytes] | None:
        return next(((n, self.contents[n]) for n in VOCABULARIES if n in self.contents), None)

    @functools.cached_property
    def _digest(self) -> str:
        others = [getattr(self, field.name) for field in dataclasses.fields(self)[1:]]
        return digest({**self.contents, "": repr(others).encode()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TextFiles) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"TextFiles({self.origin[0]!r}, {self._digest[:12]})"


def digest(contents: Mapping[str, bytes]) -> str:
    each = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    return hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest()


def encoder_source(source: Source) -> Source:
    """Where the encoder lies. Early sentence-transformers gave it a folder, `0_Transformer`."""
    source.available(CONFIG)  # The first file that is found settles the commit.
    listed = _present(source, MODULES).get(MODULES)
    return source.within(_encoder_folder(read_modules(listed)) if listed else "")


def read_modules(contents: bytes) -> list[tuple[str, str]]:
    """The type and the folder of each module that a modules.json lists."""
    modules = []
    for module in parse_json(MODULES, contents, list):
        path = module.get("path") if isinstance(module, dict) else None
        if not isinstance(path, str) or "\\" in path or {"/", ".."} & {*PurePosixPath(path).parts}:
            raise ValueError(f"{MODULES} must give paths inside its folder, but has {path!r}.")
        modules.append((str(module.get("type")), "/".join(PurePosixPath(path).parts)))
    return modules


def module_folders(modules: list[tuple[str, str]]) -> dict[str, str]:
    """The type of the module in each folder, without the encoder's."""
    return {
        folder: kind for kind, folder in modules if folder not in ("", _encoder_folder(modules))
    }


def _encoder_folder(modules: list[tuple[str, str]]) -> str:
    return next((folder for kind, folder in modules[:1] if kind.endswith("Transformer")), "")


class _Part(NamedTuple):
    contents: dict[str, bytes]
    unknown: list[str]


def _read_tokenizer(source: Source) -> _Part:
    contents = _present(source, *TOKENIZER)
    # tokenizer.json holds the vocabulary and the merges again.
    spare = (*VOCABULARIES, *_MERGES) if _DEFINITION in contents else ()
    wanted = [name for name in TOKENIZER if name not in (*contents, *spare)]
    # Libraries fetch a tokenizer's files together, so a vocabulary and settings vouch for the rest.
    vouching = (_TOKENIZER_SETTINGS, *(() if _has_vocabulary(contents) else (_DEFINITION,)))
    return _Part(contents, _unknown(source, wanted, vouching))


def _read_pipeline(source: Source) -> _Part:
    contents = _present(source, MODULES, PIPELINE_SETTINGS, COLBERT_SETTINGS)
    wanted, vouching = [MODULES, PIPELINE_SETTINGS, COLBERT_SETTINGS], [MODULES]
    if MODULES not in contents:
        return _Part(contents, _unknown(source, [n for n in wanted if n not in contents], vouching))
    modules = read_modules(contents[MODULES])
    encoder = source.within(_encoder_folder(modules))
    if encoder is not source:
        first, *rest = json.loads(contents[MODULES])
        contents[MODULES] = json.dumps([first | {"path": ""}, *rest], indent=2).encode()
    contents |= (settings := _present(encoder, *ENCODER_SETTINGS))
    unknown = [] if settings else _unknown(encoder, ENCODER_SETTINGS, ENCODER_SETTINGS[:1])
    for folder, kind in module_folders(modules).items():
        config, *weights = (f"{folder}/{name}" for name in MODULE_FILES)
        contents |= _present(source, config)
        contents |= (stored := _present(source, weights[0]) or _present(source, weights[1]))
        wanted += [config] if stored else [config, *weights]
        # Libraries fetch the settings before the modules, so a module's config vouches for those.
        vouching += [] if kind.endswith("Normalize") else [config]
    unknown += _unknown(source, [name for name in wanted if name not in contents], vouching)
    return _Part(contents, unknown)


def _present(source: Source, *names: str) -> dict[str, bytes]:
    found = {name: file.read_bytes() for name in names if (file := source.available(name))}
    return {name: data for name, data in found.items() if data != PLACEHOLDER}


def _unknown(source: Source, lacking: Collection[str], vouching: Collection[str] = ()) -> list[str]:
    """Those that exist. A cache with no list of the files must also rule out the `vouching`."""
    doubted = {name for name in vouching if source.exists(name) is None}
    return [name for name in lacking if name in doubted or source.exists(name)]


def _has_vocabulary(contents: Collection[str]) -> bool:
    return any(name in contents for name in VOCABULARIES)
