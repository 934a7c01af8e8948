import json

import pytest

from jaxops.cli import _checking, _running, main


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs the command, which must end with this status. Gives its records and its messages."""
    # That would change JAX's settings for the tests that follow.
    for module in _checking, _running:
        monkeypatch.setattr(module, "keep_compiled_programs", lambda: None)

    def command(*arguments, status=0):
        capfd.readouterr()
        found = main([*map(str, arguments), "--dtype", "float32"])
        out, err = capfd.readouterr()
        assert found == status, err
        if status:
            assert err.startswith("jaxops: error: ") and err.count("\n") == 1
        return [json.loads(line) for line in out.split("\n")[:-1]], err

    return command
