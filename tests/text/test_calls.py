"""What all jobs share: their inputs, chunks, devices and threads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import text_oracles
from text_checkpoints import checkpoint, classifier
from text_oracles import EXACT

from jaxops.text import Embedder, Reranker, _chunks

_random = np.random.default_rng(0)
MANY = [" ".join(_random.choice(["red", "cat", "Paris", "é"], n % 50)) for n in range(400)]


@pytest.fixture(scope="module")
def embedder():
    return Embedder(checkpoint(), **EXACT)


@pytest.fixture(scope="module")
def expected():
    return text_oracles.embeddings(checkpoint(), MANY)


@pytest.mark.parametrize("devices", [1, None])
def test_order_chunks_and_devices_change_nothing(monkeypatch, expected, devices, capsys):
    monkeypatch.setattr(_chunks, "_FIRST_CHUNK", 2000)
    order, used = _random.permutation(len(MANY)), jax.local_devices()[:devices]
    embedder = Embedder(checkpoint(), devices=devices and used, progress=True, **EXACT)
    np.testing.assert_allclose(embedder.encode(MANY[i] for i in order), expected[order], 0, 1e-4)
    assert "400/400" in capsys.readouterr().err


def test_threads_get_their_own_results_and_their_own_errors(embedder, expected):
    def call(index):
        if index % 7 == 0:
            with pytest.raises(TypeError, match=r"texts\[1\] must be a str"):
                embedder.encode(["red", None])
        return embedder.encode(MANY[index : index + 1 + index % 3])[0]

    with ThreadPoolExecutor(24) as pool:
        np.testing.assert_allclose(list(pool.map(call, range(200))), expected[:200], 0, 1e-4)


@pytest.mark.parametrize("bad", [None, float("nan"), b"red", 3])
def test_what_is_no_text_is_named_by_its_index(embedder, bad):
    with pytest.raises(TypeError, match=r"texts\[2\] must be a str"):
        embedder.encode(["red", "cat", bad])
    with pytest.raises(TypeError, match=r"pairs\[1\] must be a pair of str"):
        Reranker(classifier("score")).predict([("a", "b"), ("a", bad)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 67}, "max_length must be from 5 to 66"),
        ({"too_long": "cut"}, "too_long must be None"),
        ({"devices": 2}, "devices must list some of"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Embedder(checkpoint(), **options)


def test_neither_torch_nor_transformers_is_needed():
    program = f"""import sys
sys.modules.update(torch=None, transformers=None, pyarrow=None)
from jaxops.text import Embedder
print(*Embedder({str(checkpoint())!r}, dtype="float32").encode("red"))"""
    printed = subprocess.check_output([sys.executable, "-P", "-c", program], text=True)
    expected = text_oracles.embeddings(checkpoint(), "red")
    np.testing.assert_allclose(np.float32(printed.split()), expected, 0, 2e-3)
