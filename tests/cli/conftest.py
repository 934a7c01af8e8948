import importlib
import io
import json
import sys

import pytest
from stand_in import StandIn

from jaxops.cli import main
from jaxops.cli.jobs import running
from jaxops.cli.records import chunk


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs the command, which must end with this status. Gives its records and its messages."""
    # That would change JAX's settings for the tests that follow.
    for name in "commands.check", "jobs.running":
        module = importlib.import_module(f"jaxops.cli.{name}")
        monkeypatch.setattr(module, "keep_compiled_programs", lambda: None)

    def command(*arguments, status=0, stdin=None):
        if stdin is not None:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capfd.readouterr()
        found = main([*map(str, arguments), "--dtype", "float32"])
        out, err = capfd.readouterr()
        assert found == status, err
        if status == 2:
            *notices, error = err.splitlines()
            assert error.startswith("jaxops: error: ")
            assert all(notice.startswith("jaxops: warning: ") for notice in notices)
        return [json.loads(line) for line in out.split("\n")[:-1]], err

    return command


@pytest.fixture
def task(monkeypatch, tmp_path):
    """Stands in for any model. The test runs in an empty folder, with three records to a chunk."""
    task = StandIn()
    monkeypatch.setattr(running, "load", task.load)
    monkeypatch.setattr(chunk, "CHUNK_RECORDS", 3)
    monkeypatch.chdir(tmp_path)
    return task
