"""The examples that run a DeBERTa, as a user runs them."""

import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from text_checkpoints import classifier

NLI = "cross-encoder/nli-deberta-v3-xsmall"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
# On an accelerator the examples compute in bfloat16.
TOLERANCE = 2e-4 if jax.default_backend() == "cpu" else 5e-2

LINE = '{"premise": "red café", "hypothesis": "blue\u2028cat"}'


@pytest.fixture
def checkpoint():
    return classifier(*"abc", family="deberta-v2")


def records(output):
    return [json.loads(line) for line in output.split("\n")[:-1]]


@pytest.mark.hub(NLI)
def test_the_pretrained_model_classifies_a_pair_from_the_command_line(run):
    texts = "It rained all night.", "The street is dry."
    (record,) = records(run("classify_pairs.py", *texts))
    assert record["prediction"] == "contradiction"

    transformers = pytest.importorskip("transformers")
    inputs = transformers.AutoTokenizer.from_pretrained(NLI)(*texts, return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(NLI)(**inputs).logits
    expected = logits.softmax(-1)[0].tolist()
    np.testing.assert_allclose(list(record["probabilities"].values()), expected, atol=TOLERANCE)


def test_an_untidy_file_gives_what_a_clean_one_does(run, checkpoint, tmp_path):
    clean, untidy = tmp_path / "clean.jsonl", tmp_path / "untidy.txt"
    clean.write_bytes(f"{LINE}\n{LINE}\n".encode())
    untidy.write_bytes(f"\ufeff\r\n{LINE} \r\n\t\r\n\ufeff{LINE}".encode())
    output = run("classify_pairs.py", "--model", checkpoint, "--file", clean)
    assert run("classify_pairs.py", "--model", checkpoint, "--file", untidy) == output
    assert output.count(LINE.removesuffix("}")) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-1].encode(), "line 3: .* is not JSON"),
        (b'["red", "cat"]', "line 3: it is not a JSON object"),
        (b'{"premise": "red"}', 'line 3: no column "hypothesis"'),
        (b'{"premise": null, "hypothesis": "red"}', 'line 3: "premise" must be some text'),
        (b'{"premise": "caf\xe9", "hypothesis": "red"}', "line 3: it is not UTF-8"),
    ],
    ids=["cut off", "array", "missing", "null", "Latin-1"],
)
def test_a_bad_line_is_named_and_nothing_is_printed(
    run, checkpoint, tmp_path, capsys, line, message
):
    file = tmp_path / "pairs.jsonl"
    file.write_bytes(f"{LINE}\n\n".encode() + line)
    with pytest.raises(SystemExit, match=message):
        run("classify_pairs.py", "--model", checkpoint, "--file", file)
    assert not capsys.readouterr().out


def test_gradients_reach_the_encoder_through_linen(run, checkpoint):
    report = run("from_linen.py", "--model", checkpoint)
    norms = dict(re.findall(r"(\w+): [\d,]+ parameters, gradient norm (.+)", report))
    assert norms.keys() == {"encoder", "head"}
    assert all(0 < float(norm) < np.inf for norm in norms.values())


def test_a_long_document_lowers_its_loss(run):
    report = run("long_document.py", "--length", 30, "--steps", 8)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", report)]
    assert len(losses) == 8
    assert losses[-1] < losses[0]


@pytest.mark.hub(NLI)
def test_the_layer_runs_offline_from_a_filled_cache(examples):
    for name in FILES:
        hf_hub_download(NLI, name)
    finished = subprocess.run(
        [sys.executable, examples / "deberta_layer.py"],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    report = dict(re.findall(r"^(.+?): (.+)$", finished.stdout, re.MULTILINE))
    path, tolerance = ("cuda", 0.25) if jax.default_backend() == "gpu" else ("xla", 1e-4)
    assert report["path"].startswith(path)
    assert float(report["largest difference from plain jax.numpy in float32"]) < tolerance
    assert report["path with weights"].startswith(path)
    assert float(report["largest difference with weights"]) < tolerance
    assert report["attention weights"].startswith("(8, 6, 128, 128)")
    assert report["jaxops"].endswith(" ms")
    assert report["plain jax.numpy"].endswith(" ms")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "is not a folder"),
        ({"config.json": "{}"}, "lacks model.safetensors, tokenizer.json"),
        (dict.fromkeys(FILES, '{"model_type": "bert"}'), "config.json: .* but got 'bert'"),
        (dict.fromkeys(FILES, '{"model_type": "deberta"}'), "needs the architecture of DeBERTa v3"),
    ],
)
def test_the_layer_explains_a_bad_folder(run, tmp_path, files, message):
    folder = tmp_path / "checkpoint"
    if files is not None:
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        run("deberta_layer.py", folder)
