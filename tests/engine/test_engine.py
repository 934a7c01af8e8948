"""The engine, on functions whose right results NumPy can tell."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._engine import sparse
from jaxops._engine.engine import Engine
from jaxops._engine.ladder import Ladder, Size
from jaxops._engine.queue import Computation, QueueFull
from jaxops._engine.token_lists import Texts, TokenLists

FLAT = [Size(1, 8, 4), Size(1, 32, 8), Size(1, 64, 16)]
ROWS = [Size(1, 8, 1), Size(4, 8, 2), Size(3, 20, 3)]
BAD, FORBIDDEN = 98, 99


def by_token(weight, inputs):
    return weight * jnp.stack([inputs.ids, inputs.type_ids, inputs.positions], -1)


def by_text(weight, inputs):
    """Each text's sum, length and prompt. As on a GPU, a text that overflows spoils its row."""
    members = inputs.segments[:, None] == jnp.arange(1, inputs.offsets.shape[1])[:, None]
    sums = (members * inputs.ids[:, None]).sum(2)
    found = weight * jnp.stack([sums, jnp.diff(inputs.offsets), inputs.prompt_lengths], -1)
    return jnp.where((inputs.ids == BAD).any(1)[:, None, None], jnp.nan, found)


def refusing(weight, inputs):
    def checked(ids):
        if (ids == FORBIDDEN).any():
            raise KeyError("a forbidden word")
        return ids

    ids = jax.pure_callback(checked, jax.typeof(inputs.ids), inputs.ids)
    return by_text(weight, inputs._replace(ids=ids))


BY_TOKEN, BY_TEXT = Computation(by_token, False), Computation(by_text, True)


def engine_of(sizes=FLAT, devices=1):
    return Engine(jnp.float32(2), Ladder(sizes, "cpu"), jax.local_devices()[:devices])


def texts_of(lists, **rest):
    return Texts(TokenLists.read("texts", lists), **rest)


def sums_of(lists, prompt=0):
    return [[2 * sum(ids), 2 * len(ids), 2 * prompt] for ids in lists]


def drawn(seed, most=40):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, random.choice([2, 9, 21]), random.integers(1, most))
    return [random.integers(0, 50, length).tolist() for length in lengths]


class Gate:
    """Leaves the engine one worker, holds that at its first batch, and records all batches."""

    def __init__(self, engine):
        engine._workers = range(1)
        self.batches, self.reached, self.opened = [], threading.Event(), threading.Event()
        engine.on_batch = self
        engine.submit(BY_TEXT, texts_of([[1]]))
        assert self.reached.wait(60)

    def __call__(self, texts, tokens):
        self.reached.set()
        assert self.opened.wait(60)
        self.batches.append(tokens)


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("sizes", [FLAT, ROWS], ids=["flat", "rows"])
def test_many_threads_each_get_their_own_results(sizes, devices):
    engine = engine_of(sizes, devices)
    engine._workers = range(3 * devices)  # As on GPUs.

    def call(seed):
        lists = drawn(seed)
        found = engine.run(BY_TEXT, texts_of(lists, prompt_lengths=np.full(len(lists), seed % 3)))
        assert found.values.tolist() == sums_of(lists, seed % 3)
        types = TokenLists.read("types", [[x % 2 for x in ids] for ids in lists])
        found = engine.submit(BY_TOKEN, texts_of(lists, types=types if seed % 2 else None)).result()
        expected = [[x, x % 2 * (seed % 2), at] for ids in lists for at, x in enumerate(ids)]
        assert (found.values / 2).tolist() == expected

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(120)))
    assert engine.waiting == 0


def test_sparse_vectors_lose_no_entry_however_dense():
    def counts_of_words(weight, inputs):
        members = inputs.segments[:, None] == jnp.arange(1, inputs.offsets.shape[1])[:, None]
        counts = -weight * (1.0 * members @ jax.nn.one_hot(inputs.ids, 20))
        return sparse.compress(jnp.where((inputs.ids == BAD).any(), jnp.nan, counts))

    engine, computation = engine_of(), Computation(counts_of_words, True, is_sparse=True)

    def call(seed):
        lists = [*drawn(seed), [*range(20)], [49], [BAD]]
        found = engine.run(computation, texts_of(lists))
        assert found.is_finite.tolist() == [True] * (len(lists) - 1) + [False]
        for ids, entries in zip(lists[:-1], found.values, strict=False):
            assert entries.tolist() == [(x, -2 * ids.count(x)) for x in range(20) if x in ids]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(12)))


@pytest.mark.parametrize("count", [0, 1, 65, 66, 67, 1000, 2103])
def test_the_list_of_sparse_entries_is_right_up_to_its_last_place_and_past_it(count):
    """It has 66 places here. Half of the entries crowd together, and so fill words of flags."""
    rng, vectors = np.random.default_rng(count), np.zeros((1, 3, 701), np.float32)
    crowd = np.arange(vectors.size - count // 2, vectors.size)
    places = [*rng.permutation(vectors.size - crowd.size)[: count - crowd.size], *crowd]
    vectors.flat[places] = rng.standard_normal(count)
    with jax.numpy_dtype_promotion("strict"):
        compressed = np.asarray(jax.jit(sparse.compress)(vectors))
    found = sparse.fetch(lambda to: np.copyto(to, compressed[: to.size]), 3)
    for entries, vector in zip(found, vectors[0].tolist(), strict=True):
        assert entries.tolist() == [(index, x) for index, x in enumerate(vector) if x]


def test_results_land_in_the_callers_array_and_progress_counts_each_text():
    lists, counts = [[3, 4, 5]] * 100, []
    out = np.zeros((100, 3), np.float32)
    found = engine_of().run(BY_TEXT, texts_of(lists), out=out, on_progress=counts.append)
    assert found.values is out
    assert (out.tolist(), sum(counts)) == (sums_of(lists), 100)


def test_callers_that_wait_share_a_batch():
    gate = Gate(engine := engine_of())
    futures = [engine.submit(BY_TEXT, texts_of([[index] * 4])) for index in range(16)]
    gate.opened.set()
    assert [future.result().values[0, 0] for future in futures] == [8 * i for i in range(16)]
    assert gate.batches == [1, 64]


def test_a_small_call_does_not_wait_for_bulk_ones():
    gate = Gate(engine := engine_of())
    bulk = [engine.submit(BY_TEXT, texts_of([[1] * 8] * 40)) for _ in range(5)]
    seen = []
    small = engine.submit(BY_TEXT, texts_of([[7]]))
    small.add_done_callback(lambda _: seen.append(len(gate.batches)))
    gate.opened.set()
    assert all(future.result().values.tolist() == sums_of([[1] * 8] * 40) for future in bulk)
    assert seen == [2]


def test_a_modest_job_takes_turns_with_a_large_one_that_has_filled_the_queue():
    gate, large, seen = Gate(engine := engine_of()), object(), []
    chunks = [engine.submit(BY_TEXT, texts_of([[1] * 8] * n), job=large) for n in (40, 40, 600)]
    modest = engine.submit(BY_TEXT, texts_of([[2] * 8] * 16), job=object(), block=False)
    modest.add_done_callback(lambda _: seen.append(len(gate.batches)))
    gate.opened.set()
    chunks[-1].result()
    assert (seen, modest.result().values.tolist()) == ([5], sums_of([[2] * 8] * 16))


def test_only_a_text_that_needs_it_gets_a_batch_past_the_largest():
    engine = Engine(jnp.float32(2), Ladder.flat("cpu", 200, 4, 64), jax.local_devices()[:1])
    gate, lists = Gate(engine), [[1] * 10] * 30 + [[2] * 200]
    gate.opened.set()
    assert engine.run(BY_TEXT, texts_of(lists)).values.tolist() == sums_of(lists)
    assert gate.batches[1:] == [60] * 5 + [200]


def test_small_calls_do_not_starve_a_bulk_one():
    gate = Gate(engine := engine_of())
    small = [engine.submit(BY_TEXT, texts_of([[1] * 8])) for _ in range(200)]
    seen = []
    bulk = engine.submit(BY_TEXT, texts_of([[1] * 8] * 16))
    bulk.add_done_callback(lambda _: seen.append(len(gate.batches)))
    gate.opened.set()
    small[-1].result()
    assert seen == [5]


def test_a_full_queue_refuses_at_once_or_waits_and_cancelling_makes_room():
    gate = Gate(engine := engine_of())
    large, futures = texts_of([[1] * 8] * 128), []
    with pytest.raises(QueueFull):
        for _ in range(5):
            futures.append(engine.submit(BY_TEXT, large, block=False))
    assert engine.waiting == 4 * 128
    small = engine.submit(BY_TEXT, texts_of([[7]]), block=False)
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(engine.submit, BY_TEXT, large)
        assert all(future.cancel() for future in futures)
        assert len(wait(futures, timeout=60).done) == 4
        last = blocked.result()
    gate.opened.set()
    assert (small.result().values[0, 0], len(last.result().values)) == (14, 128)
    assert sum(gate.batches) == 1 + 1 + 8 * 128


def test_a_text_that_overflows_spoils_no_other_callers():
    gate = Gate(engine := engine_of())
    calls = [[1, 2]], [[3], [BAD, 4], [5]], [[6]]
    futures = [engine.submit(BY_TEXT, texts_of(lists)) for lists in calls]
    gate.opened.set()
    first, second, third = (future.result() for future in futures)
    assert [x.is_finite.tolist() for x in (first, second, third)] == [[1], [1, 0, 1], [1]]
    found = [*first.values.tolist(), *second.values[::2].tolist(), *third.values.tolist()]
    assert found == sums_of([[1, 2], [3], [5], [6]])


def test_one_callers_error_harms_no_other():
    gate, computation = Gate(engine := engine_of()), Computation(refusing, True)
    futures = [engine.submit(computation, texts_of([[word]])) for word in (1, FORBIDDEN, 3)]
    gate.opened.set()
    assert "a forbidden word" in str(futures[1].exception())
    assert [future.result().values[0, 0] for future in futures[::2]] == [2, 6]
    engine.submit(computation, texts_of([[FORBIDDEN]] * 100)).exception()
    assert "a forbidden word" in str(engine.failure)
    assert engine.submit(computation, texts_of([[5]])).result().values[0, 0] == 10
    assert (engine.failure, engine.waiting) == (None, 0)


def test_the_callers_matmul_precision_reaches_the_worker():
    def is_highest(_, inputs):
        return jnp.full_like(inputs.ids, jax.config.jax_default_matmul_precision == "highest")

    engine, computation = engine_of(), Computation(is_highest, False)
    for precision in "highest", "bfloat16":
        with jax.default_matmul_precision(precision):
            found = engine.submit(computation, texts_of([[1]])).result()
        assert found.values[0] == (precision == "highest")


def test_an_engine_that_is_no_longer_used_is_freed():
    engine = engine_of()
    engine.submit(BY_TEXT, texts_of([[1]])).result()
    reference, engine = weakref.ref(engine), None
    for _ in range(600):
        gc.collect()
        if reference() is None:
            break
        time.sleep(0.1)
    assert reference() is None


def test_only_the_first_computation_of_a_warm_up_gets_the_spare_sizes():
    traced = []

    def noting(function):
        return lambda weight, x: traced.append((function, x.ids.size)) or function(weight, x)

    first, second = Computation(noting(by_text), True), Computation(noting(by_token), False)
    ladder = Ladder(FLAT[::2], "cpu", spare=FLAT[1:2])
    engine = Engine(jnp.float32(2), ladder, jax.local_devices(backend="cpu")[:1])
    engine.warmup([first, second])
    assert {*traced} == {(by_text, 8), (by_text, 32), (by_text, 64), (by_token, 8), (by_token, 64)}
    traced.clear()
    assert engine.run(second, texts_of([[1] * 30])).values[:, 0].tolist() == [2] * 30
    assert not traced


def test_a_cpu_compiles_the_sizes_for_long_texts_without_running_them(caplog):
    lengths = []

    def noting(weight, inputs):
        jax.debug.callback(lambda ids: lengths.append(ids.size), inputs.ids)
        return by_text(weight, inputs)

    ladder = Ladder(FLAT[:1], "cpu", long=FLAT[1:])
    engine = Engine(jnp.float32(2), ladder, jax.local_devices(backend="cpu")[:1])
    engine.warmup([computation := Computation(noting, True)])
    assert {*lengths} == {8}
    with jax.log_compiles():
        found = engine.run(computation, texts_of([[1] * 60]))
        assert "Finished XLA compilation" not in caplog.text
        engine.run(BY_TEXT, texts_of([[1] * 60]))
        assert "Finished XLA compilation" in caplog.text
    assert found.values.tolist() == sums_of([[1] * 60])


@pytest.mark.parametrize("platform", ["gpu", "cpu"])
@pytest.mark.parametrize("length", [8, 129, 200, 257, 300, 449, 512])
def test_after_a_warmup_little_of_a_large_call_is_padding(platform, length):
    ladder = Ladder.flat(platform, 512, 4)
    ladder.compiled["any"].update(ladder.sizes)
    for count in 9400 // length, 2**17 // length:
        left, spent = count, 0
        while left:
            offsets = length * np.arange(left + 1)
            size = ladder.choose(offsets, "any", left < count)
            left, spent = left - sum(size.fill(offsets)), spent + size.tokens
        assert count * length / spent > 0.85
