"""What all jobs share: their inputs, tokenizers, chunks, devices and threads."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import text_oracles
from text_checkpoints import TEXTS, checkpoint, classifier, each_tokenizer
from text_oracles import EXACT

from jaxops.models import AutoModel
from jaxops.text import Embedder, Reranker, task, tokenize, tokenize_words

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
    monkeypatch.setattr(task, "_FIRST_CHUNK", 2000)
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


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "copy")


@pytest.mark.parametrize("lowers", [True, False])
def test_a_bare_vocabulary_with_a_placeholder_for_its_length(folder, lowers):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)) + "\n")
    settings = {"do_lower_case": lowers, "model_max_length": int(1e30)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = Embedder(folder, **EXACT).encode(TEXTS)
    np.testing.assert_allclose(ours, text_oracles.embeddings(folder, TEXTS), 0, 1e-4)


@pytest.mark.parametrize(
    ("family", "setting"), [("roberta", "add_prefix_space"), ("deberta-v2", "do_lower_case")]
)
def test_a_tokenizers_config_overrules_its_definition(tmp_path, family, setting):
    folder = shutil.copytree(checkpoint(family=family), tmp_path / "copy")
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {setting: True}))
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    (ids,), _ = tokenize(AutoModel.from_pretrained(folder), ["Paris is wet"], 48)
    assert ids.tolist() == theirs("Paris is wet")["input_ids"]


def test_a_tokenizer_that_cannot_be_used_is_explained(folder):
    (folder / "tokenizer.json").write_text('{"version": "1.0", "mod')
    with pytest.raises(ValueError, match=r"tokenizer\.json"):
        Embedder(folder)
    (folder / "tokenizer.json").rename(folder / "spm.model")
    with pytest.raises(FileNotFoundError, match=r"SentencePiece.*save_pretrained"):
        Embedder(folder)


@each_tokenizer
def test_ids_for_training_are_those_of_transformers(family):
    folder = checkpoint(family=family)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    model, pairs = AutoModel.from_pretrained(folder), [("Who?", text) for text in TEXTS if text]
    encoded = theirs(pairs, truncation=True, max_length=20, return_token_type_ids=True)
    ids, types = tokenize(model, pairs, 20)
    assert [x.tolist() for x in ids] == encoded["input_ids"]
    assert [x.tolist() for x in types] == encoded["token_type_ids"]

    words = ["Zoë's", "résumé", "went", "東京", "."]
    (ids,), (starts,) = tokenize_words(model, [words], 48)
    encoded, text = theirs(" ".join(words)), " ".join(words)
    assert ids.tolist() == encoded["input_ids"]
    assert starts[starts >= 0].tolist() == [0, 1, 2, 3, 4]
    for word, token in enumerate(np.flatnonzero(starts >= 0)):
        assert token == encoded.char_to_token(text.index(words[word])) or family != "bert"


def test_neither_torch_nor_transformers_is_needed():
    program = f"""import sys
sys.modules.update(torch=None, transformers=None, pyarrow=None)
from jaxops.text import Embedder
print(*Embedder({str(checkpoint())!r}, dtype="float32").encode("red"))"""
    printed = subprocess.check_output([sys.executable, "-P", "-c", program], text=True)
    expected = text_oracles.embeddings(checkpoint(), "red")
    np.testing.assert_allclose(np.float32(printed.split()), expected, 0, 2e-3)
