"""A GPU's default shapes waste few tokens, whatever the texts' lengths and number."""

import jax
import numpy as np
import pytest
from families import IDS, LONGEST, every_family, in_torch, load, saved

from jaxops.models import Predictor
from jaxops.models._serving import planning, runner

SHAPES = planning.read_shapes(planning._LARGE_SHAPES, 512)
LONGER = planning.with_longer_rows(SHAPES)
ALL = [*SHAPES, *LONGER.values()]


def planned(lengths, compiled=ALL):
    """The batches' shapes, once it is checked that each text has one place of its own."""
    planner = planning.Planner(SHAPES, lambda length: length // 4, planning.FEW_TOKENS, LONGER)
    batches = list(planner.plan(np.array(lengths), compiled, is_whole_call=sum(lengths) <= 16384))
    assert sorted(text for batch in batches for text in batch.texts) == list(range(len(lengths)))
    for batch in batches:
        assert batch.layout.lengths.tolist() == [lengths[text] for text in batch.texts]
        assert np.count_nonzero(batch.layout.mask(batch.shape)) == batch.layout.lengths.sum()
        assert batch.layout.ranks.max() < batch.shape.length // 4
    return [batch.shape for batch in batches]


@pytest.mark.parametrize("length", [8, 129, 171, 257, 300, 384, 410, 449, 512])
def test_many_texts_of_one_length_fill_most_of_their_batches(length):
    lengths = [length] * (2**19 // length)
    assert sum(lengths) / sum(shape.tokens for shape in planned(lengths)) > 0.85


@pytest.mark.parametrize(("count", "shape"), [(32, (1, 128)), (33, (2, 512)), (1025, (16, 512))])
def test_a_row_holds_no_more_texts_than_it_has_results(count, shape):
    assert planned([1] * count, compiled=[]) == [shape]


def test_texts_that_pack_well_keep_ordinary_rows():
    lengths = np.random.default_rng(0).integers(1, 513, 1000).tolist()
    assert set(planned(lengths)[: sum(lengths) // 16384]) == {(32, 512)}


@pytest.mark.parametrize(
    ("count", "rows"),
    [(8, [8]), (9, [8, 2]), (17, [16, 2]), (24, [16, 8]), (27, [32]), (41, [32, 8, 2])],
)
def test_a_partly_filled_batch_is_divided_where_that_is_quicker(count, rows):
    assert planned([512] * count) == [(each, 512) for each in rows]


def test_nothing_compiles_for_the_sake_of_dividing():
    assert planned([512] * 9, compiled=[]) == [(16, 512)]
    assert planned([257] * 14, compiled=SHAPES) == [(16, 512)]
    assert planned([257] * 14) == [(1, 4096)]
    assert planned([257] * 33) == [(2, 4096), (1, 1024)]


def test_only_the_kernels_get_joined_rows(implementation, monkeypatch):
    monkeypatch.setattr(planning, "_SMALL_SHAPES", [(64, LONGEST)])
    monkeypatch.setattr(planning, "_LARGE_SHAPES", [(64, LONGEST)])
    model = load("bert", dtype="bfloat16", implementation=implementation)
    assert bool(Predictor(model)._runner._planner.longer_rows) == (implementation == "cuda")
    assert not Predictor(model, devices=jax.devices("cpu"))._runner._planner.longer_rows


@every_family
def test_a_row_may_outrun_the_table_of_positions(family, implementation, monkeypatch):
    dtype, tolerance = ("float16", 3e-2) if implementation == "cuda" else ("float32", 1e-4)
    monkeypatch.setattr(planning, "_SMALL_SHAPES", [(48, LONGEST)])
    monkeypatch.setattr(planning, "_LARGE_SHAPES", [(48, LONGEST)])
    if implementation == "xla":
        monkeypatch.setattr(runner, "skips_other_texts", lambda *_: True)
    shapes, launch = [], runner.Runner._launch
    monkeypatch.setattr(
        runner.Runner, "_launch", lambda *x: shapes.append(x[1].shape[1:]) or launch(*x)
    )
    head, ids = "ForSequenceClassification", np.tile(IDS[:, :13], (20, 1))
    found = Predictor(load(family, head, dtype=dtype, implementation=implementation))(ids)
    assert shapes == [(6, 8 * LONGEST)]
    expected = in_torch(saved(family, head)[0], ids).logits.detach()
    np.testing.assert_allclose(found, expected, atol=tolerance)
