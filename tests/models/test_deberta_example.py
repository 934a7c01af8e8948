"""examples/deberta_layer.py, as a user runs it."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from huggingface_hub import hf_hub_download

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "deberta_layer.py")
FILES = ("config.json", "model.safetensors", "tokenizer.json")


def test_example_runs_offline_from_a_filled_cache():
    for name in FILES:
        hf_hub_download("cross-encoder/nli-deberta-v3-xsmall", name)
    finished = subprocess.run(
        [sys.executable, EXAMPLE],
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
def test_example_explains_a_bad_folder(tmp_path, monkeypatch, files, message):
    folder = tmp_path / "checkpoint"
    if files is not None:
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(folder)])
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(EXAMPLE, run_name="__main__")
