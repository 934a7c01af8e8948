import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def examples():
    return Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(examples, monkeypatch, capsys):
    """Runs an example with these arguments, and returns what it prints."""
    monkeypatch.syspath_prepend(examples)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(examples / name), run_name="__main__")
        return capsys.readouterr().out

    return run
