"""The examples that run a DeBERTa, as a user runs them."""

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


@pytest.fixture
def checkpoint():
    return classifier(*"abc", family="deberta-v2")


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
