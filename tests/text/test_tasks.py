"""What every text class can do: take a model in memory, save, pickle, and hold its weights once."""

import copy
import gc
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import text_oracles
from text_checkpoints import AWKWARD, LONG, NLI, checkpoint, classifier, reader, tagger
from text_oracles import EXACT

from jaxops import models, text

TEXTS, LABELS = AWKWARD[:2], ["red", "dog"]
PAIRS = [("Who?", each) for each in TEXTS]
# For each class: its checkpoint, its class of model, our call and the oracle's.
TASKS = {
    text.Embedder: (
        checkpoint,
        models.AutoModel,
        lambda task: task.encode(TEXTS),
        lambda folder: text_oracles.embeddings(folder, TEXTS),
    ),
    text.Reranker: (
        lambda: classifier("score"),
        models.AutoModelForSequenceClassification,
        lambda task: task.predict(PAIRS),
        lambda folder: text_oracles.relevance(folder, PAIRS),
    ),
    text.Classifier: (
        lambda: classifier(*NLI),
        models.AutoModelForSequenceClassification,
        lambda task: task(TEXTS),
        lambda folder: text_oracles.classes(folder, TEXTS),
    ),
    text.ZeroShotClassifier: (
        lambda: classifier(*NLI),
        models.AutoModelForSequenceClassification,
        lambda task: task(TEXTS, LABELS),
        lambda folder: text_oracles.zero_shot(folder, TEXTS, LABELS),
    ),
    text.EntityTagger: (
        tagger,
        models.AutoModelForTokenClassification,
        lambda task: task(TEXTS),
        lambda folder: text_oracles.entities(folder, TEXTS),
    ),
    text.QuestionAnswerer: (
        reader,
        models.AutoModelForQuestionAnswering,
        lambda task: task(*PAIRS[0]),
        lambda folder: text_oracles.answer(folder, *PAIRS[0]),
    ),
}


def assert_same(ours, theirs):
    for found, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert found == (
            expected if isinstance(expected, str) else pytest.approx(expected, abs=1e-4)
        )


@pytest.mark.parametrize("kind", TASKS)
def test_a_model_in_memory_its_copies_and_its_saved_folder(kind, tmp_path):
    folder, auto, ours, theirs = TASKS[kind]
    model, expected = auto.from_pretrained(folder(), dtype="bfloat16"), theirs(folder())
    task = kind(model, **EXACT)
    jax.tree.map(lambda leaf: leaf.delete(), model)
    for each in task, pickle.loads(pickle.dumps(task)), copy.deepcopy(task):
        assert_same(ours(each), expected)
    task.save(tmp_path)
    assert_same(theirs(tmp_path), expected)


def test_a_saved_classifier_keeps_its_length(tmp_path):
    ours = text.Classifier(classifier(*NLI), max_length=9, **EXACT)
    ours.save(tmp_path)
    text_oracles.assert_same_scores(ours([LONG]), text_oracles.classes(tmp_path, [LONG]))


def test_a_saved_length_holds_past_the_usual_one_and_over_an_earlier_tokenizer(tmp_path):
    folder = checkpoint(family="deberta-v2", position_biased_input=False)
    pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder).save_pretrained(
        tmp_path
    )
    text.Embedder(folder, max_length=200).save(tmp_path)
    assert text.Embedder(tmp_path).max_length == 200
    folder = classifier(*NLI, family="deberta-v2", position_biased_input=False)
    text.Classifier(folder, max_length=200).save(tmp_path)
    assert text.Classifier(tmp_path).max_length == 200


def test_models_that_do_not_suit_are_refused():
    model = models.AutoModel.from_pretrained(checkpoint())
    with pytest.raises(ValueError, match="no head for this job"):
        text.Classifier(model)
    with pytest.raises(ValueError, match="takes no revision"):
        text.Embedder(model, revision="main")
    with pytest.raises(TypeError, match=r"must be one of jaxops\.models"):
        text.Embedder(model.embeddings)
    with pytest.raises(ValueError, match="Pass the original"):
        text.Embedder(model.for_inference(), dtype="bfloat16")


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_weights_are_held_once_in_the_dtype_that_is_used(family):
    def live_bytes():
        gc.collect()
        arrays = (x for x in jax.live_arrays() if x.dtype.kind in "fV" and x.ndim > 1)
        return sum(
            {
                x.unsafe_buffer_pointer(): x.nbytes
                for x in arrays
                if x.is_fully_addressable and len(x.devices()) == 1
            }.values()
        )

    def parameters_and_bytes(folder):
        model = pytest.importorskip("transformers").AutoModel.from_pretrained(folder)
        before = live_bytes()
        embedder = text.Embedder(folder, dtype="bfloat16", devices=jax.local_devices()[:1])
        embedder.encode("red")
        return np.array([model.num_parameters(), live_bytes() - before])

    # On a GPU, a batch's scratch memory outweighs so small a model. It is the same for both.
    small, large = checkpoint(family=family), checkpoint(family=family, layers=3, vocab_size=800)
    count, held = parameters_and_bytes(large) - parameters_and_bytes(small)
    assert 1.9 * count < held < 2.1 * count


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("max_seq_length", "max_length="),
        ("max_length", "max_length="),
        ("progress", "progress="),
        ("truncate_dim", "encode"),
    ],
)
def test_setting_what_would_do_nothing_is_an_error(name, advice):
    with pytest.raises(AttributeError, match=f"Embedder.{name} .*{advice}"):
        setattr(text.Embedder(checkpoint()), name, 8)


def test_the_keywords_that_callers_of_sentence_transformers_pass(capsys):
    embedder = text.Embedder(checkpoint(), **EXACT)
    found = embedder.encode(TEXTS, batch_size=1, show_progress_bar=True)
    assert "2/2" in capsys.readouterr().err
    assert_same(found, text_oracles.embeddings(checkpoint(), TEXTS))


def test_a_forked_worker_gets_an_error_and_a_spawned_one_its_vectors(tmp_path):
    program = f"""import multiprocessing
from jaxops.models import AutoModel
from jaxops.text import Embedder
def embed():
    return Embedder(model).encode("red")
if __name__ == "__main__":
    model = AutoModel.from_pretrained({str(checkpoint())!r})
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            pool.apply_async(embed).get(120)
        except RuntimeError as error:
            print(error)
    embedder = Embedder({str(checkpoint())!r}, dtype="float32")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for call in (embedder.encode, ["red"]), (Embedder, [{str(checkpoint())!r}]):
            try:
                pool.apply_async(*call).get(120)
            except RuntimeError as error:
                print(error)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(embedder.encode, ["red"]))
"""
    (script := tmp_path / "program.py").write_text(program)
    *errors, vector = subprocess.check_output([sys.executable, script], text=True).splitlines()
    assert ['get_context("spawn")' in error for error in errors] == [True] * 3
    expected = text_oracles.embeddings(checkpoint(), "red")
    np.testing.assert_allclose(np.float32(vector.split()), expected, 0, 2e-3)
