"""Reads the tensors of a checkpoint, in safetensors or PyTorch's format, whole or in shards."""

import importlib.util
import json
import mmap
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxops._checkpoint.source import Source, read_json

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
_INDEX = ".index.json"
INDEXES = (SAFETENSORS + _INDEX, PICKLE + _INDEX)
WEIGHT_FILES = (SAFETENSORS, INDEXES[0], PICKLE, INDEXES[1])
_LARGEST_HEADER = 10**8  # The limit of the safetensors format.
_FLOATS = {
    "F32": jnp.float32,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}

Readers = dict[str, Callable[[], Any]]


def read_tensors(source: Source) -> Mapping[str, Any]:
    file = source.find(*WEIGHT_FILES)
    if not file.name.endswith(_INDEX):
        return open_tensors(file)
    return open_tensors(*map(source.find, shard_names(file)), like=file.stem.removesuffix(".index"))


def open_tensors(*files: Path, like: str = "") -> Mapping[str, Any]:
    """The files' format goes by the name `like`, or else by their own."""
    readers: Readers = {}
    for file in files:
        # Opened here first, since the libraries misreport a file that may not be read.
        with file.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise ValueError(f"{file} is a Git LFS pointer, not weights. Run git lfs pull.")
        is_safetensors = (like or file.name).endswith(".safetensors")
        readers |= _open_safetensors(file) if is_safetensors else _open_pickle(file)
    return LazyTensors(readers)


def tensors_in(name: str, contents: bytes) -> dict[str, Any]:
    """Those of a small file that is in memory."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, Path(name).name)).write_bytes(contents)
        return dict(open_tensors(file))


class LazyTensors(Mapping[str, Any]):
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


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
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
    byte_ranges = _byte_ranges(file)
    with file.open("rb") as stream:
        mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def read(name: str) -> np.ndarray:
        """safetensors gives NumPy no float8, and keeps every page that it has read in memory."""
        stored = archive.get_slice(name)
        if stored.get_dtype() not in _FLOATS:
            return archive.get_tensor(name)
        start, stop = byte_ranges[name]
        data = np.frombuffer(mapped, np.uint8, stop - start, start).copy()
        mapped.madvise(mmap.MADV_DONTNEED)
        return data.view(_FLOATS[stored.get_dtype()]).reshape(stored.get_shape())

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
    if torch.__version__ < "2.6":
        raise ImportError(
            f"Before torch 2.6, reading {file} could run code that it holds, and this is torch "
            f"{torch.__version__}. Upgrade torch, or use a checkpoint in safetensors."
        )
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling can raise anything.
        raise ValueError(
            f"{file} is truncated or damaged, or holds more than tensors: {error}"
        ) from error
    if not isinstance(tensors, Mapping):
        raise ValueError(f"{file} must hold a state dict, but holds a {type(tensors).__name__}.")
    return {name: partial(tensors.__getitem__, name) for name in tensors}
