"""The three training examples learn a task, and save what the oracles and the command can load."""

import itertools
import json
import re

import jax
import numpy as np
import pytest
import text_oracles
from safetensors.numpy import load_file
from text_checkpoints import NLI, checkpoint, classifier
from text_oracles import EXACT, assert_same_scores

from jaxops.text import Classifier, Embedder, EntityTagger

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has no", "ignore:Could not find a")
with_and_without_lora = pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["whole", "LoRA"])
COLOURS, OTHERS = ("red", "blue"), ("cat", "dog", "Paris", "night", "street", "wet")
PHRASES = [" ".join(words) for n in (1, 2) for words in itertools.product(OTHERS, repeat=n)]


@pytest.fixture
def train(run, tmp_path):
    """Gives the saved folder, and the held-out score."""

    def train(script, records, model, *options, name="tuned"):
        file, folder = tmp_path / "records.jsonl", tmp_path / name
        file.write_text("\n".join(map(json.dumps, records)))
        usual = "--model", model, "--steps", 60, "--learning-rate", 0.02, "--batch-per-device", 4
        report = run(script, file, folder, *usual, *options)
        return folder, float(re.search(r"held-out .*: (\S+)", report)[1])

    return train


def coloured(labels):
    pairs = itertools.product(zip(COLOURS, labels, strict=False), PHRASES)
    return [{"text": f"{colour} {rest}", "label": label} for (colour, label), rest in pairs]


@with_and_without_lora
def test_a_classifier_learns_integer_labels(train, lora):
    folder, accuracy = train("fine_tune.py", coloured([10, 2]), checkpoint(), *lora)
    assert accuracy == 1
    texts = ["red cat dog wet", "blue cat dog wet"]
    scores = Classifier(folder, **EXACT)(texts)
    assert [next(iter(each)) for each in scores] == ["10", "2"]
    if lora:
        options = "--lora", "--steps", 1, "--learning-rate", 1e-9
        assert train("fine_tune.py", coloured([10, 2]), folder, *options, name="more")[1] == 1
    else:
        assert_same_scores(scores, text_oracles.classes(folder, texts))


def test_a_regressor_learns(train):
    folder, error = train(
        "fine_tune.py", coloured([0.5, 2]), checkpoint(), "--learning-rate", 0.005, "--steps", 200
    )
    assert error < 0.3
    assert Classifier(folder)("blue cat") == {"score": pytest.approx(2, abs=0.3)}


@pytest.mark.parametrize(("labels", "is_kept"), [(NLI, True), (("007", "1.1", "2.0"), False)])
def test_a_head_is_kept_only_for_its_own_labels(train, labels, is_kept):
    records = [{"premise": "red", "hypothesis": x, "label": y} for x in OTHERS for y in labels]
    model = classifier(*NLI)
    folder, _ = train("fine_tune.py", records, model, "--steps", 1, "--learning-rate", 1e-9)
    heads = (load_file(each / "model.safetensors")["classifier.weight"] for each in (model, folder))
    assert np.allclose(*heads, atol=1e-6) == is_kept
    assert list(json.loads((folder / "config.json").read_text())["id2label"].values()) == [*labels]


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="atomic sums differ from run to run")
def test_a_resumed_run_equals_one_that_never_stopped(train, tmp_path, monkeypatch):
    import orbax.checkpoint as ocp

    arguments = "fine_tune.py", coloured("ab"), checkpoint(), "--steps", 12
    resumable = *arguments, "--checkpoints", tmp_path / "state", "--save-every", 4
    whole, _ = train(*arguments, name="whole")
    save, steps = ocp.CheckpointManager.save, []

    def stop_once(self, step, **options):
        steps.append(step)
        if len(steps) == 10:
            raise KeyboardInterrupt
        return save(self, step, **options)

    monkeypatch.setattr(ocp.CheckpointManager, "save", stop_once)
    with pytest.raises(KeyboardInterrupt):
        train(*resumable)
    with pytest.raises(SystemExit, match="of a run with other settings"):
        train(*resumable, "--lora")
    resumed, _ = train(*resumable)
    assert steps[10:] == [9, 10, 11, 12]
    np.testing.assert_equal(*(load_file(each / "model.safetensors") for each in (whole, resumed)))


@with_and_without_lora
def test_a_tagger_learns(train, lora):
    sentences = [f"{first} {second}".split() for first in PHRASES for second in ("Paris", "wet")]
    records = [
        {"tokens": words, "labels": ["B-LOC" if word == "Paris" else "O" for word in words]}
        for words in sentences
    ]
    folder, accuracy = train("train_tagger.py", records, checkpoint(), *lora)
    assert accuracy == 1
    assert [entity["word"] for entity in EntityTagger(folder)("dog Paris cat")] == ["Paris"]


@with_and_without_lora
def test_an_embedder_learns_and_sentence_transformers_agrees(train, lora):
    records = [{"anchor": x, "positive": y} for x, y in zip(OTHERS, "aeinrs", strict=True)] * 10
    folder, share = train("train_embedder.py", records, checkpoint(), *lora)
    assert share == 1
    expected = text_oracles.embeddings(folder, PHRASES)
    np.testing.assert_allclose(Embedder(folder, **EXACT).encode(PHRASES), expected, 0, 1e-4)


@with_and_without_lora
def test_an_embedder_keeps_its_pipeline_and_starts_at_sentence_transformers_loss(
    run, tmp_path, lora
):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    still = checkpoint(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    pooling = modules.Pooling(32, ("cls", "max"), include_prompt=False)
    steps = [modules.Transformer(str(still), max_seq_length=12), pooling, modules.Dense(64, 8)]
    prompts = {"query": "Who ", "document": "red blue "}
    before = library.SentenceTransformer(modules=steps, prompts=prompts, device="cpu")
    before.save(str(tmp_path / "base"), create_model_card=False)
    columns = {"anchor": PHRASES[:3], "positive": PHRASES[9:12], "negative": PHRASES[20:23]}
    lines = [",".join(row) for row in [columns, *zip(*columns.values(), strict=True)]]
    (tmp_path / "records.csv").write_text("\n".join(lines))
    options = "--model", tmp_path / "base", "--steps", 2, "--learning-rate", 0.01, "--held-out", 0
    report = run("train_embedder.py", tmp_path / "records.csv", tmp_path / "tuned", *options, *lora)

    documents = before.encode_document(columns["positive"] + columns["negative"])
    scores = 20 * before.similarity(before.encode_query(columns["anchor"]), documents)
    loss = float(re.search(r"step 1 of 2: loss (\S+)", report)[1])
    assert loss == pytest.approx(-scores.log_softmax(1).diag().mean().item(), abs=1e-3)
    after = library.SentenceTransformer(str(tmp_path / "tuned"), device="cpu")
    assert (after.prompts, after.max_seq_length) == (prompts, 12)
    assert after[1].get_config_dict() == pooling.get_config_dict()
    # An adapter has no place for Dense layers, so there they stay as they were.
    assert after[2].linear.weight.equal(before[2].linear.weight) == bool(lora)


def test_two_spellings_of_a_label_are_refused(train, tmp_path):
    records = [{"text": "red", "label": label} for label in ("yes", " yes ", "Yes.")]
    with pytest.raises(SystemExit, match=r"line 3: label 'Yes\.' was 'yes' before"):
        train("fine_tune.py", records, "never loaded")
    assert [file.name for file in tmp_path.iterdir()] == ["records.jsonl"]


@pytest.mark.parametrize(("name", "message"), [(".", "exists already"), ("a/b", "cannot write in")])
def test_the_output_is_checked_before_any_work(train, capsys, name, message):
    with pytest.raises(SystemExit):
        train("fine_tune.py", [], "never loaded", name=name)
    assert message in capsys.readouterr().err
