"""On a CPU, a long job moves to shapes that fit its batches closely."""

import itertools

import jax
import numpy as np
import pytest
from families import IDS, auto, each_kind, every_family, in_torch, load, saved
from flax import nnx

from jaxops._engine.ladder import Batch, Shape
from jaxops.models import Predictor
from jaxops.models._packing import Layout
from jaxops.models._serving import trimming

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is for CPUs alone")
HIDDEN_SIZE = 64


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(trimming, "_COMPILE_COST", 0)


def assert_as_alone(predictor, theirs, lengths):
    texts = [np.resize(np.roll(IDS, index), length) for index, length in enumerate(lengths)]
    for text, found in zip(texts, predictor(texts), strict=True):
        expected = in_torch(theirs, text[None])[0][0].detach().numpy()
        np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)


@every_family
@pytest.mark.usefixtures("at_once")
def test_a_closer_shape_gives_a_text_what_it_gives_alone(compilations, family):
    assert_as_alone(Predictor(load(family)), saved(family)[0], [7, 3, 8, 5, 1])
    assert compilations() == [(3, 8)]


@each_kind
@pytest.mark.usefixtures("at_once")
def test_every_text_of_a_classifier_keeps_its_result(compilations, family):
    head = "ForSequenceClassification"
    predictor = Predictor(load(family, head))
    for lengths in [1] * 5, [5]:
        assert_as_alone(predictor, saved(family, head)[0], lengths)
    assert compilations() == [(3, 8), (1, 8)]


@pytest.mark.usefixtures("at_once")
def test_texts_of_several_batches_return_in_order(compilations):
    theirs, folder = saved("bert", max_position_embeddings=512)
    assert_as_alone(Predictor(auto("").from_pretrained(folder)), theirs, [129] * 8 + [257] * 2)
    assert (6, 136) in compilations()


def test_a_shape_compiles_once_it_has_paid_for_that(compilations, monkeypatch):
    monkeypatch.setattr(trimming, "_COMPILE_COST", 40 * HIDDEN_SIZE**2)
    predictor = Predictor(load("bert"))
    for expected in [(1, 24)], [(1, 24)], [(1, 24), (1, 8)], [(1, 24), (1, 8)]:
        predictor([IDS[0, :5]])  # It would save 16 tokens.
        assert compilations() == expected


@pytest.mark.usefixtures("at_once")
def test_nothing_compiles_after_warmup(compilations):
    predictor = Predictor(load("bert"))
    predictor.warmup()
    warmed = compilations()
    for lengths in [5], [5, 9, 2]:
        assert_as_alone(predictor, saved("bert")[0], lengths)
    assert compilations() == warmed


class Wrapped(nnx.Module):
    def __init__(self, encoder):
        self.encoder = encoder

    def __call__(self, ids, mask):
        return self.encoder(ids, mask)


@pytest.mark.usefixtures("at_once")
def test_a_users_shapes_or_module_keep_their_shapes(compilations):
    for predictor in Predictor(load("bert"), [(2, 16)]), Predictor(Wrapped(load("bert"))):
        assert_as_alone(predictor, saved("bert")[0], [5])
    assert compilations() == [(2, 16), (1, 24)]


@pytest.mark.usefixtures("at_once")
@pytest.mark.parametrize(
    ("count", "length", "expected"),
    [(9, 65, (9, 72)), (2, 257, (2, 272)), (2, 500, (2, 512)), (64, 12, (32, 24))],
)
def test_the_closest_shape(count, length, expected):
    lengths = np.full(count, length)
    batch = Batch(Shape(2, 512), np.arange(count), Layout.first_fit(lengths, 512, 128))
    assert trimming.Trimmer(lambda row: row // 4, HIDDEN_SIZE).trimmed(batch).shape == expected


@pytest.mark.usefixtures("at_once")
def test_only_so_many_shapes_are_added():
    trimmer, given = trimming.Trimmer(lambda row: row, HIDDEN_SIZE), Shape(1, 8192)
    lengths = itertools.chain(range(1, 8192), [5])
    *shapes, again = (trimmer.for_one(length, given) for length in lengths)
    assert len(set(shapes) - {given}) == 32
    assert again == (1, 8)
