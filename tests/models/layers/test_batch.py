"""Positions and pooling, against loops over each text's tokens."""

import jax
import numpy as np
import pytest
from families import IDS, each_kind, in_torch, load, saved
from tiny_deberta import assert_trees_close, quick_jit, run

from jaxops._layers import pooling
from jaxops._layers.activations import activate, of_torch
from jaxops._layers.batch import Batch

CLASSIFIER = "ForSequenceClassification"
RANDOM = np.random.default_rng(0)
ANY_ORDER = RANDOM.integers(0, 4, (6, 13)) * np.array([1, 1, 1, 1, 1, 0])[:, None]
IN_ORDER = np.array([[1] * 4 + [2] + [3] * 6 + [0] * 2, [1] * 13, [0] * 13])


def end_to_end(ids, segments, count):
    lengths = (segments[:, None] == np.arange(1, count + 1)[:, None]).sum(2)
    offsets = np.pad(lengths.cumsum(1), [(0, 0), (1, 0)])
    starts = np.take_along_axis(offsets, np.maximum(segments - 1, 0), 1)
    positions = (np.arange(segments.shape[1]) - starts) * (segments != 0)
    return Batch.end_to_end(*map(np.int32, (ids, 0 * ids, segments, positions, offsets)))


def batch_of(kind, count=4):
    if kind == "end to end":
        return IN_ORDER, end_to_end(IN_ORDER, IN_ORDER, count)
    mask = {"any order": ANY_ORDER, "bool": ANY_ORDER > 1, "unmasked": np.ones((2, 13), int)}[kind]
    given = None if kind == "unmasked" else mask
    return np.int32(mask), Batch.from_mask(np.int32(mask), given, max_texts=count)


every_batch = pytest.mark.parametrize("kind", ["end to end", "any order", "bool", "unmasked"])


@every_batch
def test_each_tokens_place_in_its_text(kind):
    mask, batch = batch_of(kind)
    found = np.stack([batch.positions, batch.first_columns, batch.last_columns], -1)
    found = np.broadcast_to(found, (*mask.shape, 3))
    for (row, column), number in np.ndenumerate(mask):
        own = np.flatnonzero(mask[row] == number) if number else np.array([column])
        assert found[row, column].tolist() == [(own < column).sum(), own[0], own[-1]]


def test_texts_may_have_any_numbers():
    batch = Batch.from_mask(np.zeros((1, 6), int), np.array([[900, -3, 0, 900, -3, -3]]))
    assert batch.positions.tolist() == [[0, 0, 0, 1, 1, 2]]


@pytest.mark.parametrize("skipped", [0, 2])
@every_batch
def test_pooling_reads_a_texts_own_tokens_alone(kind, skipped):
    mask, batch = batch_of(kind)
    hidden, weights = RANDOM.standard_normal((*mask.shape, 2)), RANDOM.random(mask.shape)
    hidden[mask == 0], hidden[mask == 2], hidden[mask == 3] = np.nan, np.nan, 1e30
    ways = pooling.first, pooling.last, pooling.mean, pooling.largest

    @quick_jit
    def pool(hidden, batch):
        batch = batch.without_first(0 * batch.lengths + skipped) if skipped else batch
        return [way(hidden, batch) for way in ways] + [pooling.total(hidden, batch, weights)]

    found = np.stack(pool(hidden, batch), 2)
    for row, text in np.ndindex(found.shape[:2]):
        own = np.flatnonzero(mask[row] == text + 1)[skipped:]
        x, expected = hidden[row, own], np.zeros((5, 2))
        if own.size:
            expected = x[0], x[-1], x.mean(0), x.max(0), weights[row, own] @ x
        np.testing.assert_allclose(found[row, text], expected, 1e-5, 1e-6)


@pytest.mark.parametrize("mask", [None, np.ones((3, 24), bool)], ids=["unmasked", "bool"])
def test_rows_of_one_text_are_not_sorted(mask):
    program = jax.jit(lambda m, mask: m(IDS, mask).logits).lower(load("roberta", CLASSIFIER), mask)
    assert "stablehlo.sort" not in program.as_text()


@each_kind
def test_texts_end_to_end_give_what_transformers_gives_them_alone(family):
    texts = [IDS[0], IDS[1, :1], IDS[2, :11]]
    segments = np.repeat([1, 2, 3, 0], [24, 1, 11, 4])[None]
    batch = end_to_end(np.concatenate([*texts, [0] * 4])[None], segments, 4)
    logits = quick_jit(lambda model, batch: model._apply(batch))(load(family, CLASSIFIER), batch)
    alone = [in_torch(saved(family, CLASSIFIER)[0], x[None]).logits.detach()[0] for x in texts]
    assert_trees_close(logits[0], np.stack([*alone, np.zeros(3)]), 1e-4)


@pytest.mark.parametrize("has_offsets", [True, False])
def test_a_long_row_is_as_exact_at_its_end_as_at_its_start(has_offsets):
    family, count = "modernbert", 200
    ids, segments = np.tile(IDS[:1], count), np.repeat(np.arange(1, count + 1), 24)[None]
    batch = end_to_end(ids, segments, count) if has_offsets else Batch.from_mask(ids, segments)
    hidden = quick_jit(lambda model, batch: model._apply(batch))(load(family), batch)
    alone = in_torch(saved(family)[0], IDS[:1]).last_hidden_state.detach().numpy()
    assert_trees_close(hidden, np.tile(alone, (1, count, 1)), 2e-5)


def test_pooling_under_meshes_and_export():
    hidden, mask = np.float32(RANDOM.standard_normal((6, 13, 2))), np.int32(ANY_ORDER)

    def pool(hidden, mask):
        batch = Batch.from_mask(mask, mask, max_texts=3)
        return pooling.total(hidden, batch, batch.positions)

    members = mask[:, None] == np.arange(1, 4)[:, None]
    expected = (members * (members.cumsum(2) - 1)) @ hidden
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    rows = jax.P("x")
    split = jax.device_put((hidden, mask), jax.NamedSharding(mesh, rows))
    shapes = jax.export.symbolic_args_specs((hidden, mask), ("b, s, _", "b, s"))
    for found in (
        quick_jit(pool)(*split),
        quick_jit(jax.shard_map(pool, mesh=mesh, in_specs=rows, out_specs=rows))(*split),
        jax.export.export(jax.jit(pool))(*shapes).call(hidden, mask),
    ):
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


def test_a_packed_row_has_no_one_result():
    mask = np.array([[1] * 9 + [2] * 15, [0] * 4 + [2] * 20, [1] * 24])
    model = load("bert", CLASSIFIER)
    with pytest.raises(ValueError, match=r"packs several texts into a row.* max_texts=2"):
        jax.jit(lambda ids: model(ids, mask))(IDS)
    for found in run(model, IDS, mask).logits, run(model.bert, IDS, mask).pooler_output:
        assert np.isnan(found[0]).all()
        assert np.isfinite(found[1:]).all()


@pytest.mark.parametrize("name", ["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "Mish"])
def test_activations_by_torchs_names(name):
    torch, x = pytest.importorskip("torch"), np.linspace(-4, 4, 17, dtype=np.float32)
    theirs = getattr(torch.nn, name)
    ours = activate(of_torch(f"{theirs.__module__}.{name}"), jax.numpy.asarray(x))
    np.testing.assert_allclose(ours, theirs()(torch.tensor(x)), atol=1e-6)


@pytest.mark.parametrize("name", ["torch.nn.Softmax", "mine.Tanh"])
def test_other_activations_are_refused(name):
    with pytest.raises(ValueError, match=name):
        of_torch(name)


@pytest.mark.parametrize(
    "family", ["mpnet", *(pytest.param(x, marks=pytest.mark.full) for x in ("qwen3", "gte"))]
)
def test_tokens_that_none_attends_to_still_get_results(family):
    """They are padding with a word of its own, which transformers computes too."""
    torch, counts = pytest.importorskip("torch"), np.int32([[24], [9], [1]])
    batch = Batch.from_mask(IDS, None).attending_to_first(counts)
    with jax.default_matmul_precision("highest"):
        found = quick_jit(lambda model: model._apply(batch))(load(family))
    mask = torch.tensor(np.arange(24) < counts)
    expected = saved(family)[0](torch.tensor(IDS), mask).last_hidden_state
    np.testing.assert_allclose(found, expected.detach().numpy(), 0, 1e-4)
