"""Keeps a run's state in a folder, through Orbax, so that it can go on after a stop."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]
from jax.experimental import multihost_utils

from jaxops._checkpoint.saving import as_json

# The state is saved this often, unless that would take more than this share of the time.
_SECONDS, _SHARE = 60, 0.05
_IDENTITY, _LOCK = "run.json", ".lock"


class Checkpoints:
    """Each is written whole before the one before is removed. Every process makes each call."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._due = manager, time.monotonic() + _SECONDS

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The last arrays and notes that were saved, if any were."""
        if (step := self._manager.latest_step()) is None:
            return None
        wanted = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(like), notes=ocp.args.JsonRestore()
        )
        found = self._manager.restore(step, args=wanted)
        return found.arrays, found.notes

    def is_due(self) -> bool:
        """By the first process's clock."""
        is_due = np.bool_(time.monotonic() > self._due)
        is_shared = jax.process_count() > 1
        return bool(multihost_utils.broadcast_one_to_all(is_due) if is_shared else is_due)

    def save(self, step: int, arrays: Any, notes: Mapping[str, Any]) -> None:
        start = time.monotonic()
        given = {"arrays": ocp.args.StandardSave(arrays), "notes": ocp.args.JsonSave(notes)}
        self._manager.save(step, args=ocp.args.Composite(**given))
        end = time.monotonic()
        self._due = end + max(_SECONDS, (end - start) / _SHARE)


@contextlib.contextmanager
def open_checkpoints(
    name: str | os.PathLike[str], identity: Mapping[str, Any]
) -> Iterator[Checkpoints]:
    """The folder must be new, empty, or that of a run with the same `identity`."""
    folder = Path(name).expanduser().resolve()
    _check(folder, identity)
    with contextlib.ExitStack() as stack:
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("The checkpoints are checked")
        if jax.process_index() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(folder / _LOCK, timeout=0))
            except filelock.Timeout:
                raise ValueError(f"Another run is using the checkpoints in {folder}.") from None
            (draft := folder / f".{_IDENTITY}").write_bytes(as_json(identity))
            draft.replace(folder / _IDENTITY)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            step_prefix="step",
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        yield Checkpoints(stack.enter_context(ocp.CheckpointManager(folder, options=options)))


def _check(folder: Path, identity: Mapping[str, Any]) -> None:
    if not (names := {file.name for file in folder.glob("[!.]*")}):
        return
    if _IDENTITY not in names:
        raise ValueError(f"{folder} has files that are not checkpoints. Name a new folder.")
    earlier = json.loads((folder / _IDENTITY).read_bytes())
    # A run that failed before its first checkpoint has left nothing to keep.
    if names == {_IDENTITY} and earlier.keys() == identity.keys():
        return
    if changed := [name for name in identity if earlier.get(name) != identity[name]]:
        raise ValueError(
            f"{folder} has the checkpoints of another run, which differs in its "
            f"{', '.join(changed)}. Repeat that run, or name a new folder."
        )
