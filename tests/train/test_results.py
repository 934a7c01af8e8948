"""Each task learns, scores itself rightly, and saves what its oracle and the server agree on."""

import pickle
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import text_oracles
from flax import nnx
from text_checkpoints import NLI, checkpoint, classifier
from text_oracles import EXACT, assert_same_scores, assert_same_spans
from training_data import (
    COLOURS,
    PHRASES,
    PROMPTS,
    QUIET,
    SENTENCES,
    TAGS,
    TEXTS,
    WORDS,
    held_out_of,
    prepared,
    sentence_folder,
    weights_in,
)

from jaxops import train
from jaxops.models import AutoModel, add_lora
from jaxops.text import Classifier, Embedder, EntityTagger, Reranker
from jaxops.train import _loop

NEW = ["red cat dog wet", "blue night Paris wet"]
FAST = {"epochs": 8, "batch_size": 8, "learning_rate": 0.005, "held_out": 0.25}
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA"])


@pytest.fixture
def served(monkeypatch):
    """Posts one request to a server of a folder."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "serve")
    import servers

    def served(folder, path, **fields):
        monkeypatch.setitem(servers.FOLDERS, folder.name, lambda: folder)
        with servers.serving(folder.name) as server:
            return server.post(path, **fields)

    return served


@pytest.fixture
def sklearn():
    return pytest.importorskip("sklearn.metrics")


@pytest.fixture
def stats():
    return pytest.importorskip("scipy.stats")


def assert_same_classes(result, folder, served):
    result.save(folder)
    expected = text_oracles.classes(folder, NEW)
    assert_same_scores(result(NEW), expected)
    assert_same_scores(Classifier(folder, **EXACT)(NEW), expected)
    answers = served(folder, "/predict", inputs=[[text] for text in NEW])
    assert_same_scores([{x["label"]: x["score"] for x in each} for each in answers], expected)


@pytest.mark.parametrize(
    "lora", [pytest.param(False, marks=pytest.mark.full), True], ids=["whole", "LoRA"]
)
def test_a_classifier(tmp_path, served, sklearn, lora):
    # One label in five is wrong, so that the scores are not all 1.
    labels = [7 if i % 5 == 0 else 10 if x == "red" else 2 for i, x in enumerate(COLOURS)]
    result, unseen = held_out_of(train.classifier, checkpoint(), TEXTS, labels, lora=lora, **FAST)
    assert result.labels == ["2", "7", "10"]
    assert [next(iter(each)) for each in result(NEW)] == ["10", "2"]
    wanted = np.array(labels)[unseen]
    assert np.unique(wanted, return_counts=True)[1] == pytest.approx([8.5, 4.25, 8.25], abs=1)
    found = [int(next(iter(each))) for each in result([TEXTS[i] for i in unseen])]
    f1 = sklearn.f1_score(wanted, found, average="macro")
    assert result.metrics == pytest.approx({"accuracy": np.mean(wanted == found), "f1": f1})
    assert_same_classes(result, tmp_path, served)
    before, after = weights_in(checkpoint()), weights_in(tmp_path)
    changed = {name for name, x in before.items() if not np.array_equal(x, after[f"bert.{name}"])}
    adapted = {f"encoder.layer.0.attention.self.{name}.weight" for name in ("query", "value")}
    assert changed == (
        adapted | {"pooler.dense.weight", "pooler.dense.bias"} if lora else {*before}
    )


@pytest.mark.full
def test_a_regressor(tmp_path, served, sklearn, stats):
    labels = np.array([2.0 * (x.startswith("red")) + 0.1 * len(x.split()) for x in TEXTS])
    # A higher rate saturates the pooler, and rounding then decides the ranks.
    options = FAST | {"learning_rate": 0.002}
    result, unseen = held_out_of(train.classifier, checkpoint(), TEXTS, labels, **options)
    found, wanted = [x["score"] for x in result([TEXTS[i] for i in unseen])], labels[unseen]
    expected = {
        "r2": sklearn.r2_score(wanted, found),
        "pearson": stats.pearsonr(wanted, found)[0],
        "spearman": stats.spearmanr(wanted, found)[0],
    }
    assert result.metrics == pytest.approx(expected, abs=1e-4)
    assert result.metrics["r2"] > 0.9
    assert_same_classes(result, tmp_path, served)


@pytest.mark.parametrize(
    ("low", "high", "lora"),
    [(1990.0, 2020.0, False), pytest.param(0.001, 0.002, True, marks=pytest.mark.full)],
)
def test_a_regressor_learns_labels_of_any_size(tmp_path, low, high, lora):
    labels = [high if colour == "red" else low for colour in COLOURS]
    result = train.classifier(checkpoint(), TEXTS, labels, lora=lora, **FAST, **QUIET)
    result.save(tmp_path)
    # A head that is kept goes on from where it was.
    again, _ = prepared(train.classifier, tmp_path, TEXTS, labels, held_out=0.25)
    assert again._scores() == pytest.approx(result.metrics, abs=0.01)
    for scores in result(NEW), text_oracles.classes(tmp_path, NEW):
        assert [x["score"] for x in scores] == pytest.approx([high, low], abs=(high - low) / 5)


def test_a_regressor_in_16_bits_gives_what_was_scored(sklearn):
    labels = np.array([2003.0 if colour == "red" else 2006.0 for colour in COLOURS])
    options = FAST | {"dtype": "bfloat16"}
    result, unseen = held_out_of(train.classifier, checkpoint(), TEXTS, labels, **options)
    found = [x["score"] for x in result([TEXTS[i] for i in unseen])]
    assert sklearn.r2_score(labels[unseen], found) == pytest.approx(result.metrics["r2"], abs=0.01)
    assert result.metrics["r2"] > 0.8


@pytest.mark.parametrize("labels", [[1990.0, 2020.0], [4.25, 4.75]])
def test_a_regressor_gets_a_new_head_for_another_unit_which_starts_at_the_mean(labels):
    folder = classifier("score", problem_type="regression")
    run, _ = prepared(train.classifier, folder, TEXTS[:20], labels * 10, held_out=0.5)
    assert run._objective.summary == "The head is new, with one output."
    assert run._scores()["r2"] > -1


def test_labels_that_a_head_cannot_resolve_are_refused():
    times = np.linspace(1.7e9, 1.7e9 + 86400, len(TEXTS))
    with pytest.raises(ValueError, match=r"vary by only 2.52e\+04 around 1700043200, .* Subtract"):
        prepared(train.classifier, checkpoint(), TEXTS, times)


def test_labels_that_float16_cannot_hold_get_a_warning():
    with pytest.warns(UserWarning, match="do not fit float16"):
        prepared(train.classifier, checkpoint(), TEXTS[:2], [2e5, 3e5])


@pytest.mark.full
def test_a_classifier_of_many_labels(tmp_path, served, sklearn):
    names = ["cat", "red", "wet"]
    labels = [[name for name in names if name in text] for text in TEXTS]
    result, unseen = held_out_of(train.classifier, checkpoint(), TEXTS, labels, **FAST)
    found = [[x[name] > 0.5 for name in names] for x in result([TEXTS[i] for i in unseen])]
    wanted = [[name in labels[i] for name in names] for i in unseen]
    expected = {
        "f1": sklearn.f1_score(wanted, found, average="macro"),
        "accuracy": sklearn.accuracy_score(wanted, found),
    }
    assert result.metrics == pytest.approx(expected)
    assert result.metrics["f1"] > result.history[0]["f1"] + 0.2
    assert_same_classes(result, tmp_path, served)


@pytest.mark.full
@with_and_without_lora
def test_a_reranker_from_an_embedder(tmp_path, served, stats, lora):
    pairs, scores = [("cat", x) for x in TEXTS], np.array(COLOURS) == "red"
    arguments = sentence_folder(), pairs, scores
    result, unseen = held_out_of(train.reranker, *arguments, lora=lora, **FAST)
    found = result.predict([pairs[i] for i in unseen])
    assert result.metrics["pearson"] == pytest.approx(
        stats.pearsonr(scores[unseen], found)[0], 1e-4
    )
    assert result.metrics["pearson"] > 0.95
    result.save(tmp_path)
    expected = text_oracles.relevance(tmp_path, new := [("cat", x) for x in NEW])
    answers = served(tmp_path, "/rerank", query="cat", texts=NEW)
    assert [x["index"] for x in answers] == [0, 1]
    for ours in (
        result.predict(new),
        Reranker(tmp_path, **EXACT).predict(new),
        [x["score"] for x in answers],
    ):
        np.testing.assert_allclose(ours, expected, 0, 1e-4)


@pytest.mark.full
@with_and_without_lora
def test_a_tagger(tmp_path, served, lora):
    # In one sentence of seven the first word is labelled as a person, which cannot be learnt.
    tags = [["B-PER", *x[1:]] if i % 7 == 0 else x for i, x in enumerate(TAGS)]
    result, unseen = held_out_of(train.tagger, checkpoint(), SENTENCES, tags, lora=lora, **FAST)
    texts = [" ".join(SENTENCES[i]) for i in unseen]
    found = {
        (i, text[: x["start"]].count(" "), x["entity_group"])
        for i, text, entities in zip(unseen, texts, result(texts), strict=True)
        for x in entities
    }
    wanted = {(i, j, tag[2:]) for i in unseen for j, tag in enumerate(tags[i]) if tag != "O"}
    precision, recall = (len(found & wanted) / len(each) for each in (found, wanted))
    f1 = 2 / (1 / precision + 1 / recall)
    assert result.metrics == pytest.approx({"f1": f1, "precision": precision, "recall": recall})
    assert 0.7 < f1 < 1
    result.save(tmp_path)
    (expected,) = text_oracles.entities(tmp_path, NEW[1:])
    assert [x["word"] for x in expected] == ["Paris"]
    assert_same_spans(result(NEW[1]), expected)
    assert_same_spans(EntityTagger(tmp_path, **EXACT)(NEW[1]), expected)
    assert_same_spans(served(tmp_path, "/tag", inputs=NEW[1:])[0], expected)


@pytest.mark.full
@with_and_without_lora
def test_an_embedder(tmp_path, served, lora):
    letters = dict(zip(WORDS, "aeinrs", strict=True))
    anchors = PHRASES + [f"{text} {text}" for text in PHRASES]
    positives = [" ".join(letters[word] for word in sorted({*text.split()})) for text in anchors]
    arguments = sentence_folder(), anchors, positives
    result, unseen = held_out_of(train.embedder, *arguments, lora=lora, **FAST)
    documents = sorted({positives[i] for i in unseen})
    scores = result.encode_query([anchors[i] for i in unseen]) @ result.encode_document(documents).T
    wanted = np.array([documents.index(positives[i]) for i in unseen])
    ranks = (np.argsort(-scores) == wanted[:, None]).argmax(1)
    assert result.metrics == pytest.approx({f"recall_at_{k}": np.mean(ranks < k) for k in (1, 10)})
    assert result.metrics["recall_at_1"] > result.history[0]["recall_at_1"] + 0.3
    result.save(tmp_path)
    dense = (weights_in(folder)["linear.weight"] for folder in (sentence_folder(), tmp_path))
    assert not np.allclose(*dense, atol=1e-3)
    expected = text_oracles.sentence_model(tmp_path).encode_query(NEW)
    for ours in (
        result.encode_query(NEW),
        Embedder(tmp_path, **EXACT).encode_query(NEW),
        served(tmp_path, "/embed", inputs=NEW, prompt_name="query"),
    ):
        np.testing.assert_allclose(ours, expected, 0, 1e-4)


def test_an_embedder_trained_in_bfloat16_at_a_rate_of_zero_is_saved_as_its_base(tmp_path):
    options = {"learning_rate": 0, "epochs": 1, "held_out": 0, "dtype": "bfloat16"}
    result = train.embedder(sentence_folder(True), PHRASES, TEXTS[:42], progress=False, **options)
    assert result.dtype == "bfloat16"
    pickle.loads(pickle.dumps(result)).save(tmp_path)
    np.testing.assert_equal(weights_in(tmp_path), weights_in(sentence_folder(True)))
    before, after = map(text_oracles.sentence_model, (sentence_folder(True), tmp_path))
    assert (after.prompts, after.max_seq_length) == (PROMPTS, 24)
    for method in ("encode", "encode_query", "encode_document"):
        np.testing.assert_array_equal(getattr(after, method)(NEW), getattr(before, method)(NEW))


def test_the_best_epoch_is_kept_and_each_program_compiles_once(capsys, tmp_path):
    scripted, weights, runs = iter([0.9, np.nan, 0.2, 0.7, 0.7, 0.6, np.nan]), [], set()
    real = _loop._Run._scores

    def scores(run):
        runs.add(run)
        weights.append([np.array(x) for x in run._learner.state.params])
        return real(run) | {"accuracy": next(scripted)}

    texts = [f"{text} {'wet ' * (i % 23)}" for i, text in enumerate(TEXTS)]
    with mock.patch.object(_loop._Run, "_scores", scores):
        result = train.classifier(checkpoint(), texts, COLOURS, **FAST | {"epochs": 6}, **EXACT)
    assert result.metrics["accuracy"] == 0.7
    result.save(tmp_path / "result")
    learner = (run := runs.pop())._learner
    learner.give_pipeline(weights[4])
    run._base.save(tmp_path / "fourth")
    np.testing.assert_equal(weights_in(tmp_path / "result"), weights_in(tmp_path / "fourth"))
    assert (learner._update._cache_size(), learner._predict._cache_size()) == (1, 1)
    printed, shown = capsys.readouterr()
    assert "Epoch 4 of 6 is kept" in printed
    assert "accuracy: 0.9000 before, 0.7000 after" in printed
    assert f"Epoch 2: loss {result.history[2]['loss']:.4f}" in shown


@pytest.mark.parametrize(("examples", "epochs"), [(18, 50), (320, 20), (10**5, 3)])
def test_few_examples_get_more_epochs(examples, epochs):
    assert train.Options().epochs_for(examples) == epochs


def test_too_few_held_out_examples_do_not_pick_an_epoch():
    run, _ = prepared(train.classifier, checkpoint(), TEXTS, COLOURS, held_out=0.1)
    run._progress.history.append({"epoch": 0, "accuracy": 0.5})
    with mock.patch.object(run, "_scores", side_effect=[{"accuracy": x} for x in (0.75, 0.625)]):
        run._end_epoch(1)
        run._end_epoch(2)
    assert run.result().metrics == {"accuracy": 0.625}


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        ("classifier", ([*TEXTS[:40], *(f" {x}" for x in TEXTS[:40])], COLOURS[:40] * 2)),
        ("reranker", ([("cat", x) for x in TEXTS[:40]] * 2, [0, 1] * 40)),
        ("embedder", (PHRASES[:40] * 2, TEXTS[:40] * 2, ["cat"] * 40 + ["dog"] * 40)),
        ("embedder", (PHRASES[:40] + TEXTS[:40], TEXTS[:40] + PHRASES[:40])),
    ],
)
def test_no_repeat_of_a_held_out_example_is_trained_on(task, columns):
    run, _ = prepared(getattr(train, task), checkpoint(), *columns, held_out=0.25)
    assert (run._seen.size, run._unseen.size) == (60, 20)
    assert not {*run._seen % 40} & {*run._unseen % 40}


def test_recall_counts_no_right_answer_as_wrong():
    # Each pair comes both ways round, "cat" has two positives, and one has a second spelling.
    anchors, positives = ["cat", "cat", "dog", "wet"], ["dog", "wet", "cat", " cat"]
    run, _ = prepared(train.embedder, sentence_folder(), anchors, positives)
    angles = {"cat": 0.0, "dog": 0.2, "wet": -0.3}
    turns = np.array([[angles[x.strip()] for x in column] for column in (anchors, positives)]).T
    vectors = np.stack([np.cos(turns), np.sin(turns)], 2)
    for chosen in [0, 1, 2, 3], [1, 2, 3]:
        assert run._objective.score(vectors[chosen], np.array(chosen))["recall_at_1"] == 1


def test_too_few_examples_differ_to_hold_one_out():
    with pytest.warns(UserWarning, match="Only 2 examples differ"):
        run, _ = prepared(
            train.classifier, checkpoint(), TEXTS[:2] * 10, COLOURS[:20], held_out=0.1
        )
    assert sorted(run._unseen % 2) == [0, 1]


def test_amounts_that_are_taken_for_classes_get_a_warning():
    with pytest.warns(UserWarning, match="84 examples have 84 labels.* --regression"):
        prepared(train.classifier, checkpoint(), TEXTS, range(100, 184))


@pytest.mark.filterwarnings("ignore:.* taken for a class")
def test_an_epoch_has_each_example_once_in_a_new_order():
    run, _ = prepared(train.classifier, checkpoint(), TEXTS, range(84), batch_size=16)
    orders = [
        np.concatenate([step.targets[step.is_real] for step in run._batches.of(run._order(epoch))])
        for epoch in (1, 2)
    ]
    assert sorted(orders[0]) == sorted(orders[1]) == [*range(84)]
    assert [*orders[0]] != [*orders[1]]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (NLI[::-1], NLI),
        (NLI[:2], NLI),
        (("007", "1.1", "2.0"), ("007", "1.1", "2.0")),
        ((["neutral"], []), ("neutral",)),
    ],
)
def test_a_head_is_kept_only_for_its_own_labels(labels, expected):
    run, _ = prepared(train.classifier, classifier(*NLI), TEXTS[: len(labels)], labels)
    model, stored = run._base.model, weights_in(classifier(*NLI))["classifier.weight"]
    assert tuple(model.config.id2label.values()) == expected
    assert np.array_equal(model.classifier.kernel[...].T, stored) == (expected == NLI)
    head = "The checkpoint's head is kept" if expected == NLI else "The head is new"
    assert run._objective.summary == f"{head}, with the labels {', '.join(expected)}."


def test_an_adapter_is_merged_before_it_is_trained_on(tmp_path):
    model = AutoModel.from_pretrained(checkpoint())
    add_lora(model, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda x: x + 0.1, nnx.state(model, nnx.LoRAParam)))
    model.save_adapter(tmp_path / "adapter")
    run, _ = prepared(train.embedder, tmp_path / "adapter", PHRASES[:4], TEXTS[:4])
    assert not run._learner._frozen
    run._base.save(tmp_path / "merged")
    expected = text_oracles.embeddings(tmp_path / "adapter", NEW)
    np.testing.assert_allclose(text_oracles.embeddings(tmp_path / "merged", NEW), expected, 0, 1e-4)
