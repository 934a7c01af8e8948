"""`jaxops serve`: its flags, and a process from start to end."""

import re
import shlex
import socket
import subprocess
import sys

import numpy as np
import pytest
import text_oracles
from servers import Server, embedder, receive, wait_until
from text_checkpoints import LONG, checkpoint, reader

from jaxops import serve
from jaxops.cli import main
from jaxops.cli.commands import parse
from jaxops.cli.commands import serve as serve_command


def test_flags_override_variables_and_the_host_has_none(monkeypatch):
    variables = {"PORT": "80", "API_KEY": "k", "AUTO_TRUNCATE": "False", "HOSTNAME": "elsewhere"}
    for name, value in (variables | {"CORS_ALLOW_ORIGIN": "a,b", "DTYPE": ""}).items():
        monkeypatch.setenv(name, value)
    found = parse(["serve", "model"])
    assert (found.port, found.api_key, found.auto_truncate, found.dtype) == (80, "k", False, None)
    assert (found.hostname, found.cors_allow_origin) == ("127.0.0.1", ["a", "b"])
    found = parse(
        shlex.split("serve -p 1 --cors-allow-origin c --cors-allow-origin d --auto-truncate")
    )
    assert (found.port, found.cors_allow_origin, found.auto_truncate) == (1, ["c", "d"], True)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("", {}, "Give a MODEL"),
        ("a a", {}, "its own --served-model-name"),
        ("--model-id a b --served-model-name c", {}, "its own --served-model-name"),
        ("a --default-prompt b --default-prompt-name c", {}, "not both"),
        ("", {"MODEL_ID": "a", "API_KEY": ""}, "API_KEY is empty"),
        ("a", {"POOLING": "cls"}, "must be mean or splade"),
        ("a", {"DENSE_PATH": "b"}, "Unset DENSE_PATH"),
        ("a", {"DTYPE": "int8"}, "must be float32 or"),
    ],
)
def test_a_mistake_is_one_line(arguments, variables, message, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["serve", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_pooling_is_for_the_models_whose_files_do_not_say(monkeypatch, capsys):
    models, start = [], ["serve", "--pooling", "splade", str(embedder())]
    monkeypatch.setattr(serve_command, "keep_compiled_programs", lambda: None)
    monkeypatch.setattr(serve, "serve", lambda settings, load: models.extend(load()))
    assert main([*start, str(checkpoint("ForMaskedLM"))]) == 0
    assert [model.kind for model in models] == ["embedder", "sparse embedder"]
    assert main(start) == 2
    assert "--pooling splade is for a masked LM" in capsys.readouterr().err


def start(*arguments):
    command = sys.executable, "-P", "-m", "jaxops", "serve", "--max-batch-tokens", "64", *arguments
    return subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)


def test_it_says_how_to_call_it_and_finishes_open_requests_on_sigterm():
    with start(embedder(), "--port", 0, "--dtype", "float32") as process:
        try:
            lines = []
            while not (lines and lines[-1].startswith("Try: curl")):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            words = shlex.split(lines[-1])
            port, path = re.fullmatch(r"http://127\.0\.0\.1:(\d+)(/.*)", words[2]).groups()
            server = Server(int(port))
            assert server.ask(path, words[-1].encode()).status == 200
            connection = server.send("/embed", {"inputs": [LONG] * 2000})
            wait_until(lambda: server.metrics()["te_request_count"] == 2)
        finally:
            process.terminate()
        expected = text_oracles.embeddings(embedder(), [LONG])
        np.testing.assert_allclose(receive(connection).body, expected.repeat(2000, 0), 0, 1e-2)
        assert process.wait() == 0


@pytest.mark.full
def test_a_server_that_cannot_start_says_why():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "already in use": (embedder(), "--port", taken.getsockname()[1]),
            "QuestionAnswerer, for which there is no route": (reader(), "--port", 0),
            "prompt_name must be one of": (embedder(), "--port", 0, "--default-prompt-name", "a"),
        }
        for message, arguments in cases.items():
            with start(*arguments) as process:
                assert message in process.stderr.read() and process.wait() == 2
