"""Each task's loss and gradients on one batch, against transformers and sentence-transformers."""

import jax
import numpy as np
import pytest
import text_oracles
from families import auto
from flax import nnx
from text_checkpoints import ENTITIES, NLI, checkpoint, classifier
from training_data import (
    NO_DROPOUT,
    PHRASES,
    PROMPTS,
    QUIET,
    TEXTS,
    loss_and_gradients,
    prepared,
    sentence_folder,
)

from jaxops import train
from jaxops.text import Classifier, EntityTagger
from jaxops.text.tagging import label_tokens
from jaxops.train._embedder import _loss

PAIRS = list(zip(PHRASES[:5], TEXTS[30:35], strict=True))
NUMBERS = [0.5, 2, -1.0, 0.0, 3.5]
# Long enough that their batch has several rows for each device.
LONG = [f"{text} {'It rained all night ' * (2 + i % 3)}" for i, text in enumerate(TEXTS[:24])]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def in_transformers(folder, head):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return auto(head, transformers).from_pretrained(folder), tokenizer


def assert_same(ours, loss, *modules):
    loss.backward()
    assert ours[0] == pytest.approx(loss.item(), rel=1e-5)
    theirs = {name: x.grad for module in modules for name, x in module.named_parameters()}
    assert ours[1].keys() == theirs.keys()
    largest = max(x.abs().max().item() for x in theirs.values() if x is not None)
    for name, gradient in theirs.items():
        expected = 0 if gradient is None else gradient.numpy()
        np.testing.assert_allclose(ours[1][name], expected, 0, 1e-4 * largest, err_msg=name)


@pytest.mark.parametrize(
    ("names", "problem_type", "labels", "targets"),
    [
        (NLI, None, [NLI[i] for i in (2, 0, 1, 1, 0)], [2, 0, 1, 1, 0]),
        pytest.param(("score",), "regression", NUMBERS, NUMBERS, marks=pytest.mark.full),
        pytest.param(
            ("a", "b"),
            "multi_label_classification",
            [["a"], [], ["b", "a"], ["b"], ["a"]],
            [[1.0, 0], [0, 0], [1, 1], [0, 1], [1, 0]],
            marks=pytest.mark.full,
        ),
    ],
    ids=["single", "regression", "multi"],
)
def test_a_classifier(torch, tmp_path, names, problem_type, labels, targets):
    folder = classifier(*names, problem_type=problem_type, **NO_DROPOUT)
    ours = loss_and_gradients(*prepared(train.classifier, folder, PAIRS, labels), tmp_path)
    model, tokenizer = in_transformers(folder, "ForSequenceClassification")
    inputs = tokenizer(PAIRS, padding=True, return_tensors="pt")
    assert_same(ours, model(**inputs, labels=torch.tensor(targets)).loss, model)


def test_a_reranker(torch, tmp_path):
    folder, scores = classifier("score", **NO_DROPOUT), [1, 0, 0.25, 1, 0]
    ours = loss_and_gradients(*prepared(train.reranker, folder, PAIRS, scores), tmp_path)
    model = text_oracles.sentence_model(folder, "CrossEncoder")
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    loss = BinaryCrossEntropyLoss(model)([*zip(*PAIRS, strict=True)], torch.tensor(scores))
    assert_same(ours, loss, model[0].model)


def test_a_tagger(torch, tmp_path):
    folder = checkpoint("ForTokenClassification", ENTITIES, **NO_DROPOUT)
    sentences = [["Ada", "Lovelace", "went"], ["Paris"], ["in", "red", "Straße", "."]]
    labels = [["B-PER", "I-PER", "O"], ["B-LOC"], ["O", "B-LOC", "I-LOC", "O"]]
    ours = loss_and_gradients(*prepared(train.tagger, folder, sentences, labels), tmp_path)
    model, tokenizer = in_transformers(folder, "ForTokenClassification")
    inputs = tokenizer(sentences, is_split_into_words=True, padding=True, return_tensors="pt")
    targets = torch.full_like(inputs["input_ids"], -100)
    for row, names in enumerate(labels):
        for word, name in enumerate(names):
            targets[row, inputs.word_to_tokens(row, word).start] = ENTITIES.index(name)
    assert_same(ours, model(**inputs, labels=targets).loss, model)


@pytest.mark.filterwarnings("ignore:.* cut to max_length")
@pytest.mark.parametrize(
    "is_plain",
    [pytest.param(True, marks=pytest.mark.full), False],
    ids=["plain", "hard, nested and in parts"],
)
def test_an_embedder(tmp_path, is_plain):
    columns = [PHRASES[:8], LONG[:8], *([] if is_plain else [LONG[8:16], LONG[16:]])]
    options = {} if is_plain else {"dimensions": [16, 4], "max_batch_tokens": 64}
    negatives = None if is_plain else [*zip(*columns[2:], strict=True)]
    run, step = prepared(train.embedder, sentence_folder(), *columns[:2], negatives, **options)
    assert (len(step.rows.ids) == 1) == is_plain
    ours = loss_and_gradients(run, step, tmp_path)

    model = text_oracles.sentence_model(sentence_folder())
    from sentence_transformers.sentence_transformer import losses

    loss = losses.MultipleNegativesRankingLoss(model)
    loss = loss if is_plain else losses.MatryoshkaLoss(model, loss, [16, 4])
    prompts = [PROMPTS["query"], *[PROMPTS["document"]] * 3]
    features = [model.preprocess(x, prompt=y) for x, y in zip(columns, prompts, strict=False)]
    assert_same(ours, loss(features, None), model[0].model, model[2])


@pytest.mark.filterwarnings("ignore:.* cut to max_length")
def test_cached_gradients_equal_plain_ones_with_dropout_on():
    run, step = prepared(
        train.embedder, sentence_folder(True), TEXTS[:12], LONG[:12], max_batch_tokens=64
    )
    learner, pipeline, key = run._learner, run._base._pipeline, jax.random.key(0)
    assert len(step.rows.ids) > 1
    graph, params, rest = nnx.split(pipeline, nnx.Param, ...)

    def plain(params, key):
        """It keeps every part's activations."""
        model, outputs = nnx.merge(graph, params, rest, copy=True), []
        for index, (ids, segments) in enumerate(zip(*step.rows[:2], strict=True)):
            lengths, rngs = (
                step.rows.prompt_lengths[index],
                nnx.Rngs(jax.random.fold_in(key, index)),
            )
            options = {"max_texts": lengths.shape[1], "prompt_lengths": lengths, "rngs": rngs}
            outputs.append(model(ids, segments, deterministic=False, **options).reshape(-1, 16))
        vectors = jax.numpy.concatenate(outputs)[step.places]
        return _loss([16], vectors, step.targets, step.is_real)

    cached = jax.jit(jax.value_and_grad(learner._loss_of))
    found, other = (cached(learner.state.params, [], step, x) for x in (key, jax.random.key(1)))
    assert abs(found[0] - other[0]) > 1e-3
    expected = jax.jit(jax.value_and_grad(plain))(params, key)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


def test_repeats_and_padding_are_no_negatives():
    # Anchor 0 comes twice, and document 10 three times. The last example is padding.
    texts = np.array([[0, 10, 20], [0, 11, 21], [1, 10, 22], [2, 12, 10], [3, 13, 23]])
    table = np.random.default_rng(0).normal(size=(24, 3))
    units = table / np.linalg.norm(table, axis=1, keepdims=True)
    negatives = [
        [20, 21, 22, 12],
        [20, 21, 22, 12],
        [20, 11, 21, 22, 12],
        [10, 20, 11, 21, 10, 22, 10],
    ]
    expected = []
    for (anchor, positive, _), others in zip(texts, negatives, strict=False):
        scores = 20 * units[[positive, *others]] @ units[anchor]
        expected.append(np.logaddexp.reduce(scores) - scores[0])
    loss = jax.jit(lambda *x: _loss([3], *x))(table[texts], texts, np.arange(5) < 4)
    assert loss == pytest.approx(np.mean(expected), rel=1e-5)


@pytest.mark.parametrize("has_prompts", [False, True])
def test_an_anchor_itself_and_another_spelling_of_its_positive_are_no_negatives(has_prompts):
    folder = sentence_folder() if has_prompts else checkpoint()
    _, step = prepared(train.embedder, folder, ["cat", "dog", "wet"], ["dog", "cat", " dog"])
    vectors = np.random.default_rng(0).normal(size=(3, 2, 16))
    units = vectors / np.linalg.norm(vectors, axis=2, keepdims=True)
    # Only "wet" has a negative left, which is "cat".
    positive, negative = 20 * units[[2, 1], 1] @ units[2, 0]
    loss = jax.jit(lambda *x: _loss([16], *x))(vectors, step.targets, step.is_real)
    assert loss == pytest.approx(np.logaddexp(0, negative - positive) / 3, abs=1e-5)


@pytest.mark.full
def test_a_run_takes_the_steps_of_adamw_with_clipping_warm_up_and_decay(torch):
    folder, labels = classifier(*NLI, **NO_DROPOUT), [2, 0, 1, 1, 0]
    options = {"epochs": 20, "learning_rate": 0.003, "held_out": 0}
    result = train.classifier(folder, PAIRS, [NLI[i] for i in labels], **options, **QUIET)
    model, tokenizer = in_transformers(folder, "ForSequenceClassification")
    inputs, losses = tokenizer(PAIRS, padding=True, return_tensors="pt"), []
    groups = [
        {"params": [x for x in model.parameters() if x.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((1, 0), (2, 0.01))
    ]
    optimizer = torch.optim.AdamW(groups)
    for share in np.interp(range(1, 21), [0, 2, 21], [0, 1, 0]):
        for group in optimizer.param_groups:
            group["lr"] = 0.003 * share
        optimizer.zero_grad()
        (loss := model(**inputs, labels=torch.tensor(labels)).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert [each["loss"] for each in result.history[1:]] == pytest.approx(losses, rel=1e-3)
    expected = model(**inputs).logits.softmax(1).detach().numpy()
    assert isinstance(result, Classifier)
    np.testing.assert_allclose([[x[n] for n in NLI] for x in result(PAIRS)], expected, 0, 1e-3)
    assert result.metrics == {}


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("scheme", ["BIO", "BIOES"])
def test_a_tagger_that_learns_its_targets_finds_the_entities_that_it_was_given(family, scheme):
    words = ["Ada", "Love-lace", "wet,", "in", "St.-Paris", "🙂x", "東", "京", "é"]
    given = {
        "BIO": ["B-PER", "I-PER", "O", "O", "B-LOC", "O", "B-LOC", "I-LOC", "O"],
        "BIOES": ["B-PER", "E-PER", "O", "O", "S-LOC", "O", "B-LOC", "E-LOC", "O"],
    }[scheme]
    names = ("O", *(f"{x}-{kind}" for x in scheme.replace("O", "") for kind in ("PER", "LOC")))
    tagger = EntityTagger(checkpoint("ForTokenClassification", names, family), max_length=64)
    labelled = label_tokens(tagger, [(words, given)])
    request = tagger.prepare(["Ada Love-lace wet, in St.-Paris 🙂x 東京 é"])
    np.testing.assert_array_equal(labelled.texts.ids.joined(), request.texts.ids.joined())
    # A token without a target may come to have any label.
    for stray in range(len(names)):
        logits = np.eye(len(names))[np.where(labelled.labels[0] < 0, stray, labelled.labels[0])]
        found = [(x["entity_group"], x["word"]) for x in request.decode([logits])[0]]
        assert found == [("PER", "Ada Love-lace"), ("LOC", "St.-Paris"), ("LOC", "東京")]
