"""Keeps compiled programs on disk, so that a later process starts sooner."""

import contextlib
import importlib
import os
import zlib
from pathlib import Path

import jax

_MOST_BYTES = 2**30
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def keep_compiled_programs() -> None:
    """In `~/.cache/jaxops/programs`, unless the user has set JAX's persistent cache up already."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxops", "programs")
    # The folder may be new or read-only, or another process may be tidying it too.
    with contextlib.suppress(OSError):
        tidy(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def tidy(folder: Path, most_bytes: int = _MOST_BYTES) -> None:
    """Removes the least recently used entries past the bound, and those that are damaged.

    JAX never writes over an entry, so one that a killed process left half written would stay.
    """
    stamp = folder / "checked"
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    # Made first, so that an entry which is written meanwhile is checked next time.
    (started := folder / "checking").touch()
    entries = {file: file.stat() for file in folder.glob("*-cache")}
    size = 0
    for file, stat in sorted(entries.items(), key=lambda x: -max(x[1].st_atime, x[1].st_mtime)):
        size += stat.st_size
        if size > most_bytes or (stat.st_ctime_ns >= checked and not _is_whole(file.read_bytes())):
            file.unlink(missing_ok=True)
    started.replace(stamp)


def _is_whole(entry: bytes) -> bool:
    """JAX compresses an entry with Zstandard if there is a module for it, or else with zlib."""
    for name in ("compression.zstd", "zstandard") if entry.startswith(_ZSTD_MAGIC) else ("zlib",):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(name)
            try:
                return bool(module.decompress(entry))
            except getattr(module, "ZstdError", zlib.error):
                return False
    return True  # It belongs to another environment.
