"""A ColBERT in Stanford's layout, which is read as the PyLate folder that means the same.

Stanford keeps the projection among the encoder's tensors, and its settings in artifact.metadata.
"""

import json
import string
from collections.abc import Mapping
from typing import Any

import safetensors.numpy

from jaxops._checkpoint.known_settings import settings_in
from jaxops._checkpoint.source import CONFIG, Source
from jaxops._checkpoint.tensors import as_numpy
from jaxops._checkpoint.text_files import COLBERT_SETTINGS, MODULES, PIPELINE_SETTINGS, read_modules
from jaxops._checkpoint.warning import warn
from jaxops._checkpoint.weights import SAFETENSORS

PROJECTION = "linear.weight"
_FOLDER = "1_Dense"


def is_stanfords(config: Mapping[str, Any]) -> bool:
    """`config` has the fields of config.json."""
    return "HF_ColBERT" in (config.get("architectures") or ())


def metadata_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    """An index has a copy, in which the settings lie one level down."""
    fields = settings_in(files, COLBERT_SETTINGS)
    return fields.get("config") or fields


def as_pylates(source: Source, files: Mapping[str, bytes], projection: Any) -> Mapping[str, bytes]:
    """The text files with the `projection`, if any, as a module. Those that have one stay."""
    if any(kind.endswith(".Dense") for kind, _ in read_modules(files.get(MODULES, b"[]"))):
        return files
    if file := source.expected(COLBERT_SETTINGS):
        files = {**files, COLBERT_SETTINGS: file.read_bytes()}
    elif COLBERT_SETTINGS not in files:
        warn(f"{source.name} has no {COLBERT_SETTINGS}, so it gets ColBERT's default settings.")
    stated = metadata_in(files)
    settings = {
        "model_type": "ColBERT",
        "query_prefix": (stated.get("query_token_id") or "[unused0]") + " ",
        "document_prefix": (stated.get("doc_token_id") or "[unused1]") + " ",
        "query_length": stated.get("query_maxlen"),
        "document_length": stated.get("doc_maxlen"),
        "attend_to_expansion_tokens": bool(stated.get("attend_to_mask_tokens")),
        "skiplist_words": [*string.punctuation] if stated.get("mask_punctuation", True) else [],
    }
    files = {name: data for name, data in files.items() if name != MODULES}
    files[PIPELINE_SETTINGS] = json.dumps(settings).encode()
    if projection is None or (weight := as_numpy(projection)).ndim != 2:
        return files
    dense = {
        "in_features": weight.shape[1],
        "out_features": weight.shape[0],
        "bias": False,
        "activation_function": "torch.nn.modules.linear.Identity",
    }
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": _FOLDER, "type": "pylate.models.Dense.Dense"},
    ]
    return files | {
        MODULES: json.dumps(modules).encode(),
        f"{_FOLDER}/{CONFIG}": json.dumps(dense).encode(),
        f"{_FOLDER}/{SAFETENSORS}": safetensors.numpy.save({PROJECTION: weight.copy()}),
    }
