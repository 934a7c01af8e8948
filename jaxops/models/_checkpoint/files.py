"""Reads and writes the files of a transformers checkpoint."""

import dataclasses
import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

_CONFIG, _SAFETENSORS, _PICKLE = "config.json", "model.safetensors", "pytorch_model.bin"
_INDEX = ".index.json"
_WEIGHT_FILES = (_SAFETENSORS, _SAFETENSORS + _INDEX, _PICKLE, _PICKLE + _INDEX)
_LARGEST_HEADER = 10**8  # The limit of the safetensors format.
# safetensors gives NumPy every float dtype but these.
_FLOAT8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}

Readers = dict[str, Callable[[], Any]]


@dataclasses.dataclass(frozen=True)
class Source:
    """A folder, or a repository on the Hugging Face Hub."""

    name: str | os.PathLike[str]
    revision: str | None
    subfolder: str | None

    def read_config(self) -> dict[str, Any]:
        return _read_json(self._find(_CONFIG))

    def read_tensors(self) -> Mapping[str, Any]:
        file = self._find(*_WEIGHT_FILES)
        files = [file]
        if file.name.endswith(_INDEX):
            files = [self._find(name) for name in _shard_names(file)]
        open_file = _open_safetensors if file.name.startswith(_SAFETENSORS) else _open_pickle
        return _LazyTensors({name: read for f in files for name, read in open_file(f).items()})

    def _find(self, *names: str) -> Path:
        """The first of these files that there is."""
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            folder /= self.subfolder or ""
            for name in names:
                if (folder / name).is_file():
                    return folder / name
            raise FileNotFoundError(f"{folder} has no {' or '.join(names)}.")
        if not isinstance(self.name, str) or self.name.startswith(("/", ".", "~")):
            raise FileNotFoundError(f"{folder} is not a folder. Name the one with {_CONFIG} in it.")
        return self._download(self.name, names)

    def _download(self, repository: str, names: tuple[str, ...]) -> Path:
        download = partial(hf_hub_download, revision=self.revision, subfolder=self.subfolder)
        for name in names:
            try:
                return Path(download(repository, name))
            except EntryNotFoundError as error:
                cause = error
        raise FileNotFoundError(
            f"{repository!r} is not a folder, and neither the Hugging Face Hub nor its cache gave "
            f"{' or '.join(names)} for it. {cause}"
        ) from cause


def write(folder: Path, config: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """Replaces a folder's config and weights, or on failure leaves both as they were."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        new_config, new_weights, old_config = (
            Path(scratch, name) for name in (_CONFIG, _SAFETENSORS, "old")
        )
        text = json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False)
        new_config.write_text(text + "\n", encoding="utf-8")
        safetensors.numpy.save_file(tensors, new_weights, metadata={"format": "pt"})
        shutil.copymode(new_config, new_weights)  # safetensors may ignore the umask.
        for file in (new_config, new_weights):
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())

        # Two renames cannot be one step, so the small file goes first and can be put back.
        if (folder / _CONFIG).exists():
            shutil.copy2(folder / _CONFIG, old_config)
        new_config.replace(folder / _CONFIG)
        try:
            new_weights.replace(folder / _SAFETENSORS)
        except BaseException:
            if old_config.exists():
                old_config.replace(folder / _CONFIG)
            else:
                (folder / _CONFIG).unlink()
            raise


class _LazyTensors(Mapping[str, Any]):
    """Reads a tensor when it is asked for, so that the host need not hold them all."""

    def __init__(self, readers: Readers) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Any:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        contents = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{file} must hold a JSON object, but holds a {type(contents).__name__}.")
    return contents


def _shard_names(index: Path) -> list[str]:
    shards = _read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise ValueError(f"{index} must have a weight_map from tensors to the files beside it.")
    return sorted(set(shards.values()))


def _open_safetensors(file: Path) -> Readers:
    try:
        archive = safetensors.safe_open(file, framework="numpy")
    except safetensors.SafetensorError as error:
        if name := _first_cut_tensor(file):
            raise ValueError(
                f"{file} is truncated, from its tensor {name!r} on. Download or copy it again."
            ) from error
        raise ValueError(f"{file} is truncated or damaged: {error}") from error
    byte_ranges = cache(partial(_byte_ranges, file))

    def read(name: str) -> np.ndarray:
        stored = archive.get_slice(name)
        if stored.get_dtype() not in _FLOAT8:
            return archive.get_tensor(name)
        start, stop = byte_ranges()[name]
        flat = np.fromfile(file, _FLOAT8[stored.get_dtype()], stop - start, offset=start)
        return flat.reshape(stored.get_shape())

    return {name: partial(read, name) for name in archive.offset_keys()}


def _byte_ranges(file: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor of a safetensors file starts and stops, according to its header."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(size, _LARGEST_HEADER)))
    offsets = {name: header[name]["data_offsets"] for name in header if name != "__metadata__"}
    return {name: (8 + size + start, 8 + size + stop) for name, (start, stop) in offsets.items()}


def _first_cut_tensor(file: Path) -> str | None:
    try:
        ranges, size = _byte_ranges(file), file.stat().st_size
    except (ValueError, LookupError, TypeError):  # The header itself is cut or damaged.
        return None
    cut = (name for name, (_, stop) in ranges.items() if stop > size)
    return min(cut, key=ranges.__getitem__, default=None)


def _open_pickle(file: Path) -> Readers:
    if not importlib.util.find_spec("torch"):
        raise ModuleNotFoundError(
            f"Only PyTorch can read {file}. Install torch, or convert the checkpoint to "
            "safetensors where it is installed: call from_pretrained, then save_pretrained.",
            name="torch",
        )
    torch = importlib.import_module("torch")
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling can raise anything.
        raise ValueError(
            f"{file} is truncated or damaged, or holds more than tensors: {error}"
        ) from error
    if not isinstance(tensors, Mapping):
        raise ValueError(f"{file} must hold a state dict, but holds a {type(tensors).__name__}.")
    return {name: partial(tensors.__getitem__, name) for name in tensors}
