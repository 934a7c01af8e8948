"""Long rows of texts, in which `key_tiles` says where each tile's keys lie."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flash_checks import KEY, Problem, in_one_array, runs
from flash_oracle import Attention

import jaxops
from jaxops.ops._attention import blockwise
from jaxops.ops._attention.key_ranges import find_key_tiles

DROPOUT = {"dropout_rate": 0.2, "dropout_key": KEY}
# The lengths of texts, in parts that the oracle takes one by one. Padding's is negative.
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts a CPU's steps")
SHORT = [[1, 70, 3, 41], [64, 63, 2, 90], [17, 17, 130, 5]]
# The kernels read the ranges in rows of more than 32 tiles.
MIXED = [*SHORT, [610, 9], *SHORT, *SHORT, [33, -150]]
ONE_LONG = [[7], [2130], [20, -3]]


def columns_of(mask):
    """The first and the last column that has each token's value. Padding has its own."""
    same = (mask[:, :, None] == mask[:, None]) & (mask[:, None] != 0)
    same |= np.eye(mask.shape[1], dtype=bool)
    return np.int32([same.argmax(2), mask.shape[1] - 1 - same[..., ::-1].argmax(2)])


class Row(Problem):
    """Each odd row has every part backwards, so that its ranges are its own."""

    @classmethod
    def of(cls, make, parts, batch, heads, width, dtype="bfloat16", *, ids=None, **options):
        ids = ids or itertools.count(1)
        masks = [runs([(next(ids) * (n > 0), abs(n)) for n in part])[0] for part in parts]
        mask = np.stack([np.hstack([m[:: (-1) ** row] for m in masks]) for row in range(batch)])
        key_tiles = np.asarray(jax.jit(find_key_tiles)(*columns_of(mask)))
        shape = (batch, mask.shape[1], mask.shape[1], heads, width)
        row = cls(make(shape, dtype, mask=mask, key_tiles=key_tiles, **options).arguments)
        row.cuts = np.cumsum([0, *map(len, masks)])
        return row

    @property
    def _unused_tokens(self):
        return dict.fromkeys(("out", "q", "k", "v"), self.arguments["mask"] == 0)

    def _answers(self, working_dtype):
        parts = []
        for start, end in itertools.pairwise(self.cuts):
            part = {name: self.arguments[name][:, start:end] for name in ("q", "k", "v", "mask")}
            part |= {"q_offset": start, "k_offset": start, "working_dtype": working_dtype}
            oracle = Attention(**self.arguments | part)
            gradients = oracle.gradients(*(x[:, start:end] for x in self.cotangents.values()))
            parts.append({"out": oracle.out, "lse": oracle.lse} | gradients)
        join = dict.fromkeys(("out", "lse", "q", "k", "v"), np.hstack)
        return {name: join.get(name, sum)([part[name] for part in parts]) for name in parts[0]}


def attention_for(row, flash):
    """The op that models call for this row's bias."""
    if "key_splits" in row.arguments:
        return flash
    if row.arguments["k"].shape != row.arguments["q"].shape:
        return functools.partial(jaxops.flash_attention, **flash.keywords)
    return in_one_array(flash)


def case(name, *arguments, sanitize=False, full=False, **options):
    """`arguments` are those of `Row.of`, which end in B, H and D."""
    marks = [pytest.mark.sanitize] * sanitize + [pytest.mark.full] * full
    return pytest.param(functools.partial(Row.of, *arguments, **options), id=name, marks=marks)


plain, tables = Problem.plain, Problem.random
portable = functools.partial(jaxops.flash_disentangled_attention, implementation="xla")
ROWS = [
    case("no_bias", plain, MIXED, 2, 1, 32, sanitize=True),
    case("four_warpgroups", plain, MIXED, 1, 12, 32, "float16", full=True),
    case("d128_with_dropout", plain, MIXED, 2, 2, 128, sanitize=True, full=True, **DROPOUT),
    case("narrow_window", plain, MIXED, 1, 1, 64, window=20),
    case("window_and_bias", plain, MIXED, 1, 2, 32, window=64, reach=40, **DROPOUT),
    case("wide_window", plain, ONE_LONG, 1, 1, 32, window=1030, reach=128, full=True),
    case("widest_window", plain, MIXED, 1, 1, 32, window=2**31 - 1, full=True),
    case("causal_groups", plain, MIXED, 2, 4, 32, key_heads=2, is_causal=True, sanitize=True),
    case("three_wide_warpgroups", plain, MIXED, 1, 8, 128, key_heads=4, is_causal=True, full=True),
    case("causal_long_text", plain, ONE_LONG, 1, 1, 32, is_causal=True, full=True),
    case("tables", tables, MIXED, 2, 1, 32, span=32, sanitize=True),
    case("far_tiles_in_one_text", tables, MIXED, 1, 4, 64, span=128, sanitize=True),
    case("three_warpgroups", tables, MIXED, 1, 10, 64, span=256, full=True),
    case("tables_d128", tables, MIXED, 2, 2, 128, "float16", full=True, **DROPOUT),
    case("more_tiles_than_lanes", tables, ONE_LONG, 1, 1, 32, full=True),
    case("split_keys", tables, MIXED, 1, 1, 32, key_splits=3, full=True),
]


@pytest.mark.parametrize("make_row", ROWS)
def test_results_and_gradients(flash, make_row):
    row = make_row()
    row.check_gradients(attention_for(row, flash))


@pytest.mark.sanitize
@pytest.mark.parametrize("make", [plain, tables], ids=["plain", "tables"])
def test_ranges_that_are_wider_than_needed_and_ids_in_no_order(flash, make):
    rng = np.random.default_rng(0)
    row = Row.of(make, MIXED, 1, 4, 32, ids=iter(2 * rng.permutation(99) - 51))
    exact = row.arguments["key_tiles"]
    wider = exact + np.int32(rng.integers(0, 40, exact.shape) * [-1, 1])
    wider[:, ::7] = -(2**31), 2**31 - 1
    row.check_gradients(attention_for(row, flash), key_tiles=wider)


@pytest.mark.sanitize
def test_ranges_that_make_no_sense_read_nothing_out_of_bounds(flash):
    row = Row.of(tables, MIXED, 1, 4, 32)
    values = np.int32([-(2**31), -1, 0, 5, 35, 36, 2**31 - 1])
    key_tiles = np.random.default_rng(0).choice(values, row.arguments["key_tiles"].shape)
    assert np.isfinite(flash(**row.arguments | {"key_tiles": key_tiles})[0].astype(float)).all()


def test_each_tile_gets_the_first_and_last_tile_of_its_texts():
    mask = runs([(1, 64), (2, 1), (3, 200), (4, 30), (0, 105)], [(0, 70), (1, 330)])
    key_tiles = np.asarray(find_key_tiles(*columns_of(mask)))
    assert key_tiles.tolist() == [[[0, 0], *[[1, 4]] * 4, [5, 5], [6, 6]], [[0, 0], *[[1, 6]] * 6]]


def test_key_tiles_are_for_self_attention():
    arguments = tables((1, 70, 90, 1, 32), key_tiles=np.zeros((1, 2, 2), np.int32)).arguments
    with pytest.raises(ValueError, match="key_tiles is for self-attention, but got 70 queries"):
        portable(**arguments)


@pytest.mark.parametrize(("make", "options"), [(tables, {}), (plain, {"window": 64, "reach": 9})])
def test_the_steps_that_accelerators_take(monkeypatch, make, options):
    monkeypatch.setattr(blockwise, "_CPU_STEP", blockwise._ACCELERATOR_STEP)
    row = Row.of(make, [[1100, 5], *SHORT], 1, 1, 4, "float32", **options)
    row.check_gradients(attention_for(row, portable))


@on_a_cpu
def test_the_portable_path_scores_only_the_keys_near_short_texts(monkeypatch):
    steps, keys_from = [], blockwise._Attention.keys_from

    def counted(attention, first):
        jax.debug.callback(steps.append, first)
        return keys_from(attention, first)

    monkeypatch.setattr(blockwise._Attention, "keys_from", counted)
    arguments = Row.of(tables, [[25] * 40, [-1000]], 1, 1, 4, "float32").arguments
    attend = functools.partial(blockwise.forward, blockwise.Bias, dropout_rate=0.0)
    mask = dict.fromkeys(("query_mask", "key_mask"), arguments["mask"])
    jax.jit(attend)(**{name: arguments[name] for name in ("q", "k", "v", "key_tiles")}, **mask)
    jax.effects_barrier()
    assert len(steps) == 16


@on_a_cpu
def test_the_portable_path_has_no_scores_as_long_as_the_row():
    def loss(q, table, mask, key_tiles):
        return portable(q, q, q, table, table, mask=mask, key_tiles=key_tiles).sum()

    shapes = {(1, 8192, 1, 8): "f4", (16, 1, 8): "f4", (1, 8192): "i4", (1, 128, 2): "i4"}
    types = itertools.starmap(jax.ShapeDtypeStruct, shapes.items())
    program = jax.jit(jax.grad(loss)).lower(*types).as_text()
    assert "64x128xf32" in program
    assert not re.search(r"(64|512)x8192", program)


def test_nan_stays_in_its_text_on_the_portable_path():
    row = Row.of(tables, [[30, 300, 30, -40]], 1, 1, 8, "float32")
    is_clean = np.isin(row.arguments["mask"], (1, 3))
    spoiled = {name: row.arguments[name].copy() for name in "qkv"}
    for x in spoiled.values():
        x[0, [35, 380]] = np.nan
    results, gradients = row.run(portable, "qkv", **spoiled)
    assert np.isnan(results["out"][0, 30:330]).all()
    for name, found in (results | gradients).items():
        np.testing.assert_allclose(found[is_clean], row._exact[name][is_clean], 0, 1e-5, name)


def test_forward_mode_and_second_derivatives():
    with jax.enable_x64(True):
        row = Row.of(tables, [[30, 140, 20, -10]], 1, 1, 4, "float64")
        k, direction, cotangents = row.arguments["k"], row.arguments["v"], row.cotangents

        def loss(k):
            return (portable(**row.arguments | {"k": k})[0] * cotangents["out"]).sum()

        def slope(k):
            return jax.jvp(loss, [k], [direction])[1]

        def exact_gradient(k):
            return Attention(**row.arguments | {"k": k}).gradients(cotangents["out"], 0 * lse)["k"]

        lse = cotangents["lse"]
        np.testing.assert_allclose(jax.jit(slope)(k), (exact_gradient(k) * direction).sum())
        ahead, behind = (exact_gradient(k + step * direction) for step in (1e-5, -1e-5))
        for first in (slope, lambda k: (jax.grad(loss)(k) * direction).sum()):
            np.testing.assert_allclose(
                jax.jit(jax.grad(first))(k), (ahead - behind) / 2e-5, 0, 1e-7
            )


def test_vmap_gives_each_row_its_own_ranges(flash):
    def mapped(pos_q, pos_k, return_lse, **by_row):
        def one_row(arrays):
            results = flash(**arrays, pos_q=pos_q, pos_k=pos_k, return_lse=return_lse)
            return [x[0] for x in results]

        return jax.vmap(one_row)({name: x[:, None] for name, x in by_row.items()})

    Row.of(tables, MIXED, 2, 1, 32).check_gradients(mapped)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_rows_on_several_devices(kind):
    row = Row.of(tables, SHORT, 2, 1, 8, "float32")
    axis_type = getattr(jax.sharding.AxisType, "Auto" if kind == "Auto" else "Explicit")
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])
    by_row = {name: row.arguments[name] for name in ("q", "k", "v", "mask", "key_tiles")}

    def attend(by_row, pos_q, pos_k):
        return portable(**by_row, pos_q=pos_q, pos_k=pos_k, return_lse=True)

    if kind == "Manual":
        specs = jax.P("rows"), jax.P(), jax.P()
        attend = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=jax.P("rows"))

    def loss(by_row, pos_q, pos_k, q):
        out, lse = attend(by_row | {"q": q}, pos_q, pos_k)
        return (out * row.cotangents["out"]).sum() + (lse * row.cotangents["lse"]).sum(), out

    with jax.set_mesh(mesh):
        by_row = jax.device_put(by_row, jax.P("rows"))
        given = by_row, row.arguments["pos_q"], row.arguments["pos_k"], by_row["q"]
        compiled = jax.jit(jax.grad(loss, (1, 3), has_aux=True)).lower(*given).compile()
        (d_pos_q, d_q), out = jax.device_get(compiled(*given))
    assert "all-gather" not in compiled.as_text()
    row.assert_results({"out": out, "q": d_q, "pos_q": d_pos_q})


@pytest.mark.parametrize("length", ["503", "s"])
def test_an_export_serves_any_batch(length):
    row = Row.of(tables, SHORT, 2, 1, 8, "float32")
    shapes = dict.fromkeys(("q", "k", "v", "mask"), f"b, {length}, ...")
    arrays = {name: row.arguments[name] for name in shapes}

    def attend(arrays):
        columns = jnp.zeros_like(arrays["mask"])
        key_tiles = find_key_tiles(columns, columns + columns.shape[1] - 1)
        return portable(**row.arguments | arrays | {"key_tiles": key_tiles})

    types = jax.export.symbolic_args_specs(arrays, shapes)
    exported = jax.export.export(jax.jit(attend), platforms=("cpu", "cuda", "tpu"))(types)
    row.assert_results(
        dict(zip(("out", "lse"), jax.device_get(exported.call(arrays)), strict=True))
    )
