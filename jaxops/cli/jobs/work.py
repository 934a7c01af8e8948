"""Keeps what a job has finished, so that the same command goes on from there after a stop.

The folder `OUTPUT.partial` holds the chunks' bytes end to end, and a journal. The journal's first
line is the job's fingerprint, and each later one describes a chunk that has been written.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxops._version import __version__
from jaxops.cli.jobs.input import stamp
from jaxops.cli.records.files import PARTIAL

_MODEL_FILES = ".json", ".safetensors", ".bin", ".model", ".txt", ".metadata"
# How many of the bad records a report names.
NAMED = 5


@dataclasses.dataclass
class Tally:
    """What there is to report of some records."""

    records: int = 0
    cut: int = 0
    bad: int = 0
    # The places and causes of the first few that are bad.
    causes: list[str] = dataclasses.field(default_factory=list)

    def __add__(self, other: "Tally") -> "Tally":
        causes = (self.causes + other.causes)[:NAMED]
        return Tally(
            self.records + other.records, self.cut + other.cut, self.bad + other.bad, causes
        )


def fingerprint(task: Any, options: argparse.Namespace, *settings: Any) -> str:
    """Changes if the model does, or anything else on which the output depends."""
    from jaxops._checkpoint.adapters import ADAPTER_CONFIG  # Which needs the models' extra.
    from jaxops._checkpoint.source import Source

    origins = [task.origin]
    given = Source(options.model, options.revision, local_files_only=True)
    if given.available(ADAPTER_CONFIG):  # Then the task's origin is only the base model.
        origins.append(given.origin)
    folders = (Path(name) for name, commit in origins if name and not commit)
    files = sorted(file for folder in folders for file in folder.rglob("*"))
    stamps = [stamp(file) for file in files if file.suffix in _MODEL_FILES and file.is_file()]
    model = type(task).__name__, origins, stamps, np.dtype(task.dtype).name, task.max_length
    return hashlib.sha256(ascii((__version__, model, settings)).encode()).hexdigest()


def folder_for(output: Path) -> Path:
    return output.with_name(output.name + PARTIAL)


def claim_folder(folder: Path, *names: str, mode: int = 0o777) -> None:
    """Makes the folder for the work. It is removed in the end, so it may hold only these."""
    folder.mkdir(mode, parents=True, exist_ok=True)
    if strangers := {x.name for x in folder.iterdir()} - {*names}:
        raise OSError(f"{folder} is needed for this job's work, but holds {min(strangers)}.")


def check_writable(output: Path) -> None:
    try:
        if output.exists():
            output.open("r+b").close()
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise OSError(f"Cannot write {output}: {error.strerror}.") from error


class Work:
    """Chunks are recalled in order for as long as they match, and from then on they are kept.

    What does not match stays until there is something to put in its place, so that a mistyped
    option loses nothing.
    """

    def __init__(self, kept: IO[bytes], journal: IO[bytes], first_line: bytes) -> None:
        self.kept, self._journal, self._first_line = kept, journal, first_line
        self._has_forgotten = False

    def recall(self, records: int, digest: str, skips_bad: bool) -> tuple[memoryview, Tally] | None:
        """The next chunk as an earlier run kept it, if it did, and all of it reached the disk."""
        if not self._journal.tell():  # It is another job's.
            return None
        ends = self.kept.tell(), self._journal.tell()
        with contextlib.suppress(ValueError):  # The journal ends here, perhaps in half a line.
            line = self._journal.readline()
            size, checksum, its_digest, counts = json.loads(line)
            encoded, tally = memoryview(self.kept.read(size)), Tally(**counts)
            is_whole = line.endswith(b"\n") and (len(encoded), _checksum(encoded)) == (
                size,
                checksum,
            )
            is_same = (tally.records, its_digest) == (records, digest)
            if is_whole and is_same and (skips_bad or not tally.bad):
                return encoded, tally
        self.kept.seek(ends[0])
        self._journal.seek(ends[1])
        return None

    def forget_the_rest(self) -> None:
        if not self._has_forgotten:
            self._has_forgotten = True
            self._journal.truncate()
            self.kept.truncate()
            if not self._journal.tell():
                self._journal.write(self._first_line)

    def keep(self, encoded: memoryview, digest: str, tally: Tally) -> None:
        self.forget_the_rest()
        self.kept.write(encoded)
        self.kept.flush()
        entry = len(encoded), _checksum(encoded), digest, vars(tally)
        self._journal.write(f"{json.dumps(entry)}\n".encode())
        self._journal.flush()


@contextlib.contextmanager
def open_work(output: Path, job: str, header_size: int) -> Iterator[Work]:
    """`job` is its fingerprint. The folder stays only if the job fails with some work to keep."""
    from filelock import FileLock, Timeout  # Which needs the models' extra.

    folder, first_line = folder_for(output), f"{job}\n".encode()
    claim_folder(folder, "journal", "kept", "lock", "parquet", mode=0o700)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout as error:
            raise OSError(f"Another job is writing {output}.") from error
        journal, kept = (stack.enter_context(_open(folder / name)) for name in ("journal", "kept"))
        kept.seek(header_size)
        if (earlier := journal.readline()) != first_line:
            if earlier:
                warnings.warn(
                    "The input, the model or the options are not those of the job that left "
                    f"{folder}, so this one starts afresh.",
                    stacklevel=1,
                )
            journal.seek(0)
        try:
            yield Work(kept, journal, first_line)
        except BaseException:
            if (folder / "journal").stat().st_size <= len(first_line):
                shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)


def put_in_place(finished: Path, output: Path) -> None:
    if output.exists():
        # The earlier file, which may be the input, must outlive a power cut until this one does.
        with finished.open("r+b") as stream:
            os.fsync(stream.fileno())
        shutil.copymode(output, finished)
    finished.replace(output)


def _open(file: Path) -> IO[bytes]:
    file.touch()
    return file.open("r+b")


def _checksum(data: memoryview) -> int:
    """Finds the holes that a power cut leaves, at a tenth of a CRC's cost and without `fsync`."""
    words, rest = divmod(len(data), 8)
    total = np.frombuffer(data, "<u8", words).sum()
    return int(total) ^ int.from_bytes(data[len(data) - rest :])
