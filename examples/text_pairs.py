"""What the examples share: reading pairs of texts, and turning them into ids."""

import dataclasses
import json
import reprlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "cross-encoder/nli-deberta-v3-xsmall"
MAX_TOKENS = 512
TEXTS = ("premise", "hypothesis")


@dataclasses.dataclass(frozen=True)
class Pair:
    """A JSON object with a premise and a hypothesis, and where it came from, for messages."""

    origin: str
    fields: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            json.dumps(self.fields, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            broken = error.object[error.start]
            raise SystemExit(f"{self.origin}: {broken!a} is not a whole character.") from error
        for name in TEXTS:
            self.text(name)

    def text(self, name: str) -> str:
        if name not in self.fields:
            raise SystemExit(f'{self.origin}: no field "{name}" among {list(self.fields)}.')
        value = self.fields[name]
        if not isinstance(value, str) or not value.strip():
            shown = json.dumps(value, ensure_ascii=False)
            raise SystemExit(f'{self.origin}: "{name}" must be some text, but is {shown}.')
        return value


def read_pairs(file: Path) -> list[Pair]:
    """The objects of a JSON Lines file, in order."""
    try:
        # Not splitlines(), which also splits at characters that a JSON string may hold.
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise SystemExit(f"{file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"{file}, line {number}: not UTF-8. Save the file as UTF-8.") from error
    pairs = [
        parse(f"{file}, line {number}", line)
        for number, line in enumerate(lines, start=1)
        if line.strip()
    ]
    if not pairs:
        raise SystemExit(f"{file} holds no pairs.")
    return pairs


def parse(origin: str, line: str) -> Pair:
    rule = 'Each line must be one object, like {"premise": "...", "hypothesis": "..."}.'
    try:
        # Joining files leaves a byte order mark at the start of each.
        fields = json.loads(line.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        cause = f"{reprlib.repr(line)} is not JSON ({error.msg})"
        raise SystemExit(f"{origin}, column {error.colno}: {cause}. {rule}") from error
    if not isinstance(fields, dict):
        raise SystemExit(f"{origin}: not a JSON object. {rule}")
    return Pair(origin, fields)


def find_tokenizer(model: str) -> Path:
    """The tokenizer.json of a checkpoint folder, or of a model on the hub."""
    if not Path(model).is_dir():
        return Path(hf_hub_download(model, "tokenizer.json"))
    file = Path(model, "tokenizer.json")
    if not file.is_file():
        raise FileNotFoundError(f"{model} has no tokenizer.json.")
    return file


def read_tokenizer(file: Path) -> Callable[[list[Any]], list[Any]]:
    """A function from texts to encodings, without the file's own padding or truncation."""
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing more exact.
        raise ValueError(f"{file} is truncated or damaged: {error}") from error
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        return partial(tokenizer.compile().encode_batch, padding=None, truncation=None)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer.encode_batch


def encode(model: str, pairs: list[Pair]) -> tuple[list[list[int]], list[list[int]]]:
    """The ids and the token types of each pair, unpadded."""
    texts = [tuple(map(pair.text, TEXTS)) for pair in pairs]
    encodings = read_tokenizer(find_tokenizer(model))(texts)
    ids = [encoding.ids for encoding in encodings]
    for pair, tokens in zip(pairs, ids, strict=True):
        if len(tokens) > MAX_TOKENS:
            raise SystemExit(
                f"{pair.origin}: the pair has {len(tokens)} tokens, but at most {MAX_TOKENS} fit. "
                "Shorten or split the premise."
            )
    return ids, [encoding.type_ids for encoding in encodings]


def pad(ids: list[list[int]], types: list[list[int]]) -> np.ndarray:
    """A model's first three arguments, stacked: ids, mask and token types, a text to a row."""
    inputs = np.zeros((3, len(ids), max(map(len, ids))), np.int32)
    for row, (text, text_types) in enumerate(zip(ids, types, strict=True)):
        inputs[:, row, : len(text)] = text, np.ones(len(text)), text_types
    return inputs
