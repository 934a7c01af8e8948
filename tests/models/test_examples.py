"""The programs in examples/, as a user runs them."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import hf_hub_download

from jaxops.models import DebertaConfig, DebertaForSequenceClassification

EXAMPLES = Path(__file__).parents[2] / "examples"
NLI = "cross-encoder/nli-deberta-v3-xsmall"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
# On an accelerator the examples compute in bfloat16.
TOLERANCE = 2e-4 if jax.default_backend() == "cpu" else 5e-2

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "red", "blue", "cat", "dog", "café"]
LINE = '{"premise": "red café", "hypothesis": "blue\u2028cat"}'


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example with these arguments, and returns what it prints."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A small random classifier, with a tokenizer of whole words that pads and truncates."""
    folder = tmp_path_factory.mktemp("checkpoint")
    config = DebertaConfig(
        vocab_size=len(WORDS),
        type_vocab_size=2,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=32,
        position_biased_input=False,
        relative_attention=True,
        pos_att_type="p2c|c2p",
        position_buckets=4,
        pooler_hidden_size=32,
        initializer_range=0.1,
        id2label={0: "a", 1: "b", 2: "c"},
    )
    DebertaForSequenceClassification(config, rngs=nnx.Rngs(0)).save_pretrained(folder)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 16},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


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


@pytest.mark.parametrize(
    ("labels", "problem"), [(1, None), (1, "regression"), (3, "multi_label_classification")]
)
@pytest.mark.filterwarnings("ignore:The checkpoint has no")
def test_scores_are_those_of_transformers_pipeline(run, checkpoint, tmp_path, labels, problem):
    model = DebertaForSequenceClassification.from_pretrained(
        checkpoint, num_labels=labels, problem_type=problem
    )
    model.save_pretrained(tmp_path)
    (record,) = records(run("classify_pairs.py", "--model", tmp_path, "red cat", "blue"))
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    ids, types = torch.tensor([[[1, 4, 6, 2, 5, 2]], [[0, 0, 0, 0, 1, 1]]])
    logits = theirs(ids, token_type_ids=types).logits.detach()[0]
    expected = logits if problem == "regression" else logits.sigmoid()
    np.testing.assert_allclose(list(record["probabilities"].values()), expected, atol=TOLERANCE)


def test_a_truncated_tokenizer_is_named(run, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    (folder / "tokenizer.json").write_text('{"version": "1.0", "mod')
    with pytest.raises(SystemExit, match=r"tokenizer\.json is truncated"):
        run("classify_pairs.py", "--model", folder, "red", "blue")


def test_an_untidy_file_gives_what_a_clean_one_does(run, checkpoint, tmp_path):
    clean, untidy = tmp_path / "clean.jsonl", tmp_path / "untidy.jsonl"
    clean.write_bytes(f"{LINE}\n{LINE}\n".encode())
    untidy.write_bytes(f"\ufeff\r\n{LINE} \r\n\t\r\n\ufeff{LINE}".encode())
    output = run("classify_pairs.py", "--model", checkpoint, "--file", clean)
    assert run("classify_pairs.py", "--model", checkpoint, "--file", untidy) == output
    assert output.count(LINE.removesuffix("}")) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-1].encode(), r"line 3, column \d+: .* is not JSON"),
        (b'["red", "cat"]', "line 3: not a JSON object"),
        (b'{"premise": "red"}', 'line 3: no field "hypothesis"'),
        (b'{"premise": null, "hypothesis": "red"}', 'line 3: "premise" must be some text'),
        (b'{"premise": "caf\xe9", "hypothesis": "red"}', "line 3: not UTF-8"),
        (rb'{"premise": "\ud83d", "hypothesis": "red"}', "line 3: .* is not a whole character"),
        (LINE.replace("red", "red " * 600).encode(), "line 3: the pair has 606 tokens"),
    ],
    ids=["cut off", "array", "missing", "null", "Latin-1", "surrogate", "too long"],
)
def test_a_bad_line_is_named_and_nothing_is_printed(
    run, checkpoint, tmp_path, capsys, line, message
):
    file = tmp_path / "pairs.jsonl"
    file.write_bytes(f"{LINE}\n\n".encode() + line)
    with pytest.raises(SystemExit, match=message):
        run("classify_pairs.py", "--model", checkpoint, "--file", file)
    assert not capsys.readouterr().out


def test_fine_tuning_learns_a_task_and_transformers_reads_the_result(run, checkpoint, tmp_path):
    # The label is the hypothesis's colour. The premise has one too, to mislead.
    rows = [
        {"premise": f"{other} {noun}", "hypothesis": hypothesis.format(colour), "label": colour}
        for colour in ("red", "blue")
        for other in ("red", "blue")
        for noun in ("cat", "dog")
        for hypothesis in ("{}", "cat {}", "{} dog café")
    ]
    seen, unseen = tmp_path / "seen.jsonl", tmp_path / "unseen.jsonl"
    seen.write_text("\n".join(json.dumps(row) for i, row in enumerate(rows) if i % 5))
    unseen.write_text("\n".join(map(json.dumps, rows[::5])))
    tuned = tmp_path / "tuned"
    with pytest.warns(UserWarning, match="classifier"):
        options = "--model", checkpoint, "--steps", 100, "--learning-rate", 0.005
        report = run("fine_tune.py", seen, tuned, *options)
    assert f"devices: {jax.device_count()}" in report
    predictions = records(run("classify_pairs.py", "--model", tuned, "--file", unseen))
    assert [row["prediction"] for row in predictions] == [row["label"] for row in rows[::5]]

    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tuned)
    ours = DebertaForSequenceClassification.from_pretrained(tuned)
    assert theirs.config.id2label == {0: "blue", 1: "red"}
    ids, types = np.array([[1, 4, 6, 2, 4, 2]]), np.array([[0, 0, 0, 0, 1, 1]])
    logits = theirs(torch.tensor(ids), token_type_ids=torch.tensor(types)).logits.detach()
    np.testing.assert_allclose(jax.jit(lambda: ours(ids, None, types).logits)(), logits, atol=1e-4)
    probabilities = list(predictions[0]["probabilities"].values())
    np.testing.assert_allclose(probabilities, logits.softmax(-1)[0], atol=TOLERANCE)


def test_fine_tuning_refuses_two_spellings_of_a_label(run, tmp_path):
    file = tmp_path / "pairs.jsonl"
    rows = [json.loads(LINE) | {"label": label} for label in ("yes", " yes ", "Yes.")]
    file.write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(SystemExit, match=r"line 3: label 'Yes\.' was 'yes' before"):
        run("fine_tune.py", file, tmp_path / "tuned")
    assert list(tmp_path.iterdir()) == [file]


def test_fine_tuning_does_not_overwrite_a_folder(run, checkpoint, capsys):
    with pytest.raises(SystemExit):
        run("fine_tune.py", EXAMPLES / "pairs.jsonl", checkpoint)
    assert "exists already" in capsys.readouterr().err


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
def test_the_layer_runs_offline_from_a_filled_cache():
    for name in FILES:
        hf_hub_download(NLI, name)
    finished = subprocess.run(
        [sys.executable, EXAMPLES / "deberta_layer.py"],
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
