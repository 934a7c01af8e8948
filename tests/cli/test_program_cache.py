"""The cache of compiled programs heals, and has a bound."""

import os
import subprocess
import sys
import zlib

import pytest

from jaxops._engine.program_cache import tidy

PROGRAM = """import jax
from jaxops._engine.program_cache import keep_compiled_programs
keep_compiled_programs()
jax.jit(lambda x: x + 1)(1)"""


@pytest.mark.full
def test_a_truncated_entry_is_written_again(tmp_path):
    environment = {name: x for name, x in os.environ.items() if "CACHE_DIR" not in name}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    command = sys.executable, "-P", "-W", "error::UserWarning", "-c", PROGRAM
    subprocess.run(command, env=environment, check=True)
    (entry,) = (folder := tmp_path / "jaxops" / "programs").glob("*-cache")
    tidy(folder)
    half = entry.stat().st_size // 2
    os.truncate(entry, half)
    subprocess.run(command, env=environment, check=True)
    assert entry.stat().st_size > half


def test_the_least_recently_used_entries_go_first(tmp_path):
    entry = zlib.compress(b"program")
    for name, used in ("a", 30), ("b", 10), ("c", 20):
        (tmp_path / f"{name}-cache").write_bytes(entry)
        os.utime(tmp_path / f"{name}-cache", (used, 0))
    tidy(tmp_path, most_bytes=2 * len(entry))
    assert sorted(file.name for file in tmp_path.glob("*-cache")) == ["a-cache", "c-cache"]
