"""Saves a model or its adapter, and removes whatever an earlier one left that would load too."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import nnx

from jaxops._checkpoint import adapters
from jaxops._checkpoint.plain_parameters import plain_parameters
from jaxops._checkpoint.restore import Frozen, checksum, kernel_shapes, parameters_of
from jaxops._checkpoint.source import CONFIG
from jaxops._checkpoint.tensors import ParameterPath
from jaxops._checkpoint.text_files import (
    MODULE_FILES,
    MODULES,
    PIPELINE,
    PLACEHOLDER,
    TOKENIZER,
    VOCABULARIES,
    TextFiles,
    digest,
    module_folders,
    read_modules,
)
from jaxops._checkpoint.warning import warn
from jaxops._checkpoint.weights import INDEXES, SAFETENSORS, WEIGHT_FILES, shard_names
from jaxops._checkpoint.writing import Weights, write

# The weights' metadata has the digest of the tokenizer that their model was loaded with.
_TOKENIZER_DIGEST = "tokenizer_sha256"


def save_model(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes a model whose adapters, if it had any, are merged."""
    folder, files = Path(folder).expanduser(), model._encoder._text_files
    if files.is_merged and _is_origin(folder, files):
        raise ValueError(
            f"{folder} is the base of this model's adapter, which would then be added to weights "
            "that already include it. Save into another folder."
        )
    as_built = nnx.eval_shape(lambda: type(model)(model.config, rngs=nnx.Rngs(0)))
    tensors = _names(model).to_tensors(plain_parameters(model, as_built))
    config = _config_fields(model) | {"dtype": model.settings.param_dtype.name}
    _save(folder, files, {CONFIG: config}, SAFETENSORS, tensors)


def save_adapter(
    model: Any, factors: Mapping[ParameterPath, adapters.Factors], folder: str | os.PathLike[str]
) -> None:
    """Writes the factors, and all else that is trained, as PEFT does."""
    files = model._encoder._text_files
    _check_base(model, files)
    trained = {
        path: np.asarray(parameter[...])
        for path, parameter in parameters_of(model).items()
        if isinstance(parameter, nnx.Param) and path[-1] not in ("lora_a", "lora_b")
    }
    on_host = jax.device_get(factors)
    fields, tensors = adapters.to_peft(_names(model), kernel_shapes(model), on_host, trained)
    fields |= {
        "base_model_name_or_path": files.origin[0],
        "revision": files.origin[1],
        "task_type": adapters.TASKS.get(model._architecture),
    }
    configs = {adapters.ADAPTER_CONFIG: fields, adapters.MODEL_CONFIG: _config_fields(model)}
    _save(Path(folder).expanduser(), files, configs, adapters.ADAPTER_WEIGHTS[0], tensors)


def as_json(contents: Any) -> bytes:
    return (json.dumps(contents, indent=2, sort_keys=True, ensure_ascii=False) + "\n").encode()


def _check_base(model: Any, files: TextFiles) -> None:
    """An adapter is loaded on the checkpoint that the model came from, which must still fit it."""
    frozen = (x[...] for x in parameters_of(model).values() if isinstance(x, Frozen))
    on_this_host = (np.asarray(x) for x in frozen if getattr(x, "is_fully_addressable", True))
    if files.is_resized:
        change = "the vocabulary was resized"
    elif files.origin[0] and not {*map(checksum, on_this_host)} <= {*files.checksums}:
        change = "the frozen weights have changed since they were loaded"
    else:
        return
    raise ValueError(
        f"save_adapter: {change}, so the adapter would not fit the base model. Use "
        "save_pretrained, which saves both as one."
    )


def _names(model: Any) -> Any:
    return model._checkpoint_class(model.config, {})


def _config_fields(model: Any) -> dict[str, Any]:
    architecture = _names(model).architecture + model._architecture
    return {**model.config.to_dict(), "architectures": [architecture]}


def _is_origin(folder: Path, files: TextFiles) -> bool:
    return str(folder.resolve()) == files.origin[0]


def _save(
    folder: Path,
    files: TextFiles,
    configs: Mapping[str, Any],
    weights: str,
    tensors: dict[str, np.ndarray],
) -> None:
    for name in WEIGHT_FILES if adapters.ADAPTER_CONFIG in configs else [adapters.ADAPTER_CONFIG]:
        if (folder / name).exists():
            raise ValueError(
                f"{folder} has {name}, and an adapter beside whole weights would be added to them "
                "when they are loaded. Save into another folder."
            )
    old_weights = _weights_in(folder)
    stale = {*old_weights, *_pipeline_in(folder)}
    beside = {**files.contents, **dict.fromkeys(files.unknown, PLACEHOLDER)}
    keeps_tokenizer = _keeps_its_tokenizer(folder, files, weights, bool(old_weights))
    if keeps_tokenizer or not files.vocabulary:
        beside = {name: data for name, data in beside.items() if name not in TOKENIZER}
    if not keeps_tokenizer:
        stale |= {*TOKENIZER}
    if placeholders := [name for name in files.unknown if name in beside]:
        warn(
            f"The model was loaded without knowing its {', '.join(placeholders)}, so {folder} gets "
            "placeholders. Replace each with the original's file, or delete it if there is none."
        )
    new = {name: as_json(fields) for name, fields in configs.items()} | beside
    metadata = {"format": "pt", _TOKENIZER_DIGEST: digest(files.tokenizer)}
    write(folder, new, Weights(weights, tensors, metadata), stale - {*new, weights})


def _keeps_its_tokenizer(folder: Path, files: TextFiles, weights: str, has_model: bool) -> bool:
    """One that is there stays if the user may have changed it for this model, and not otherwise."""
    if files.is_final or not any((folder / name).exists() for name in VOCABULARIES):
        return False
    theirs = {name: (folder / name).read_bytes() for name in TOKENIZER if (folder / name).is_file()}
    if theirs == files.tokenizer:
        return False
    ours = digest(files.tokenizer)
    if saved_with := _metadata(folder / weights).get(_TOKENIZER_DIGEST):
        is_for_this_model = saved_with == ours
    else:
        was_read_here = _is_origin(folder, files) and ours == files.tokenizer_digest
        is_for_this_model = was_read_here or not has_model or not files.vocabulary
    if not is_for_this_model and not files.is_resized:
        return False
    if files.vocabulary and theirs.get(files.vocabulary[0]) != files.vocabulary[1]:
        warn(
            f"{folder} keeps its own tokenizer, whose files differ from those that the model was "
            "loaded with. If it belongs to another model, save into a new folder."
        )
    return True


def _metadata(file: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(file, framework="numpy") as archive:
            return archive.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def _weights_in(folder: Path) -> list[str]:
    names = [*WEIGHT_FILES, *adapters.ADAPTER_WEIGHTS]
    for index in INDEXES:
        with contextlib.suppress(OSError, ValueError):  # A damaged index leads to no shards.
            names += [
                n for n in shard_names(folder / index) if n.endswith((".safetensors", ".bin"))
            ]
    return [name for name in names if (folder / name).exists()]


def _pipeline_in(folder: Path) -> list[str]:
    names = list(PIPELINE)
    with contextlib.suppress(OSError, ValueError):
        folders = module_folders(read_modules((folder / MODULES).read_bytes()))
        # A folder that is a link holds files of another model too.
        own = (
            each for each in folders if (folder / each).resolve().is_relative_to(folder.resolve())
        )
        names += [f"{each}/{name}" for each in own for name in MODULE_FILES]
    return names
