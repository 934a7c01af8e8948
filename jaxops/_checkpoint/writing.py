"""Writes a checkpoint's files, so that a failure leaves the folder as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
import safetensors.numpy

_SCRATCH, _LOCK = ".saving-", ".lock"


class Weights(NamedTuple):
    name: str
    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]


def write(
    folder: Path, files: Mapping[str, bytes], weights: Weights, stale: Collection[str]
) -> None:
    """Removes the `stale` files, replaces these, and then the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    with _scratch_in(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        try:
            _stage(new, files, weights)
        except (OSError, safetensors.SafetensorError) as error:
            raise OSError(f"Could not save to {folder}, which is unchanged: {error}") from error

        # Several renames cannot be one step, so the small files go first and can be put back.
        with contextlib.ExitStack() as undo:
            for name in (name for name in stale if (folder / name).is_file()):
                (old / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).replace(old / name)
                undo.callback((old / name).replace, folder / name)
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
            (new / weights.name).replace(folder / weights.name)
            undo.pop_all()
    for emptied in {(folder / name).parent for name in stale} - {folder}:
        with contextlib.suppress(OSError):  # It stays if it holds anything else.
            emptied.rmdir()


def _stage(folder: Path, files: Mapping[str, bytes], weights: Weights) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    safetensors.numpy.save_file(weights.tensors, folder / weights.name, weights.metadata)
    shutil.copymode(folder / next(iter(files)), folder / weights.name)  # It may ignore the umask.
    for name in (*files, weights.name):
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
