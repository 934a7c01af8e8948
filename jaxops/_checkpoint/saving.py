"""Writes a checkpoint's files, so that a failure leaves the folder as it was."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from jaxops._checkpoint.text_files import TOKENIZER, VOCABULARIES, TextFiles
from jaxops._checkpoint.warning import warn

_SCRATCH, _LOCK = ".saving-", ".lock"


def as_json(contents: Any) -> bytes:
    return (json.dumps(contents, indent=2, sort_keys=True, ensure_ascii=False) + "\n").encode()


def to_write_beside(folder: Path, files: TextFiles) -> Mapping[str, bytes]:
    """A tokenizer that is already in the folder stays, since it may be a changed one."""
    if not files.vocabulary or not any((folder / name).exists() for name in VOCABULARIES):
        return files.contents
    name, vocabulary = files.vocabulary
    if not (folder / name).exists() or (folder / name).read_bytes() != vocabulary:
        warn(
            f"{folder} keeps its own tokenizer, whose files differ from those that the model was "
            "loaded with. If it belongs to another model, save into a new folder."
        )
    return {name: data for name, data in files.contents.items() if name not in TOKENIZER}


def write(
    folder: Path, files: Mapping[str, bytes], weights: str, tensors: dict[str, np.ndarray]
) -> None:
    """Replaces these files, and then the one called `weights`."""
    folder.mkdir(parents=True, exist_ok=True)
    with _scratch_in(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        try:
            _stage(new, files, weights, tensors)
        except (OSError, safetensors.SafetensorError) as error:
            raise OSError(f"Could not save to {folder}, which is unchanged: {error}") from error

        # Several renames cannot be one step, so the small files go first and can be put back.
        with contextlib.ExitStack() as undo:
            for name in files:
                target, copy = folder / name, old / name
                if not target.parent.exists():
                    target.parent.mkdir(parents=True)
                    undo.callback(target.parent.rmdir)
                if target.exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(target, copy)
                    undo.callback(copy.replace, target)
                else:
                    undo.callback(target.unlink, missing_ok=True)
                (new / name).replace(target)
            (new / weights).replace(folder / weights)
            undo.pop_all()


def _stage(
    folder: Path, files: Mapping[str, bytes], weights: str, tensors: dict[str, np.ndarray]
) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    safetensors.numpy.save_file(tensors, folder / weights, metadata={"format": "pt"})
    shutil.copymode(folder / next(iter(files)), folder / weights)  # It may ignore the umask.
    for name in (*files, weights):
        with (folder / name).open("r+b") as stream:
            os.fsync(stream.fileno())


@contextlib.contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A running save holds its scratch's lock, so one that is not locked was left by a kill."""
    for earlier in folder.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError), filelock.FileLock(earlier / _LOCK, timeout=0):
            shutil.rmtree(earlier)
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch,
        filelock.FileLock(Path(scratch, _LOCK)),
    ):
        yield Path(scratch)
