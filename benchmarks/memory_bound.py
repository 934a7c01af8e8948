"""The ops that memory bandwidth limits, beside plain JAX and the time to move their bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain
from timing import copy_rate, integers, microseconds, random

import jaxops

HEADS, WIDTH, SPAN, WORDS = 12, 768, 256, 128_100


@dataclass
class Case:
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: tuple[Any, ...]
    bytes_moved: float


def with_backward(case: Case, backward_bytes: float, dropped: int | None = None) -> Case:
    """Adds the gradients of all arguments but `dropped`, from a cotangent like the first."""

    def both(function: Callable[..., Any], cotangent: jax.Array, *arguments: Any) -> Any:
        out, pull_back = jax.vjp(function, *arguments)
        return out, [g for index, g in enumerate(pull_back(cotangent)) if index != dropped]

    first = case.arguments[0]
    arguments = (random(first.shape, first.dtype), *case.arguments)
    total = case.bytes_moved + backward_bytes
    return Case(partial(both, case.ours), partial(both, case.plain), arguments, total)


def scores(batch: int, length: int, dtype: Any = jnp.bfloat16, backward: bool = False) -> Case:
    c2c = random((batch * HEADS, length, length), dtype)
    c2p, p2c = (random((batch * HEADS, length, 2 * SPAN), dtype) for _ in range(2))
    slot = np.asarray(plain.slot_matrix(length, length, SPAN))
    share_read = (np.ptp(slot, axis=1) + 1).mean() / (2 * SPAN)
    case = Case(
        partial(jaxops.disentangled_attention, span=SPAN, factor=0.07),
        partial(plain.scores, factor=0.07),
        (c2c, c2p, p2c),
        2 * c2c.nbytes + 2 * share_read * c2p.nbytes,
    )
    return with_backward(case, 2 * c2c.nbytes + 2 * c2p.nbytes) if backward else case


def _embedding_weights(length: int, dtype: Any) -> list[jax.Array]:
    shapes = [(WORDS, WIDTH), (2, WIDTH), (length, WIDTH), (WIDTH,), (WIDTH,)]
    return [random(shape, dtype) for shape in shapes]


def embeddings(batch: int, length: int) -> Case:
    def ours(ids: Any, type_ids: Any, word: Any, types: Any, position: Any, *norm: Any) -> Any:
        return jaxops.embed_layer_norm(
            ids, word, *norm, type_ids=type_ids, type_table=types, position_table=position
        )

    def theirs(ids: Any, type_ids: Any, word: Any, types: Any, position: Any, *norm: Any) -> Any:
        return plain.layer_norm(word[ids] + types[type_ids] + position, *norm)

    ids = integers((batch, length), WORDS), integers((batch, length), 2)
    weights = _embedding_weights(length, jnp.bfloat16)
    return Case(ours, theirs, (*ids, *weights), 2 * batch * length * WIDTH * 2)


def bert_embeddings(batch: int, length: int) -> Case:
    def ours(ids: Any, type_ids: Any, mask: Any, *weights: Any) -> Any:
        tables = "word_embeddings", "token_type_embeddings", "position_embeddings"
        named = dict(zip((*tables, "gamma", "beta"), weights, strict=True))
        return jaxops.bert_emb_layer_norm(ids, type_ids, mask, **named)

    def theirs(ids: Any, type_ids: Any, mask: Any, *weights: Any) -> Any:
        word, types, position, *norm = weights
        lengths = jnp.where(mask == 0, jnp.arange(length)[:, None], length).min(0)
        return plain.layer_norm(word[ids] + types[type_ids] + position[:, None], *norm), lengths

    ids = [integers((length, batch), end) for end in (WORDS, 2, 2)]
    weights = _embedding_weights(length, jnp.float32)
    return Case(ours, theirs, (*ids, *weights), 2 * batch * length * WIDTH * 4)


def skip_layer_norm(batch: int, length: int, backward: bool = False) -> Case:
    x, skip = (random((batch * length, WIDTH), jnp.bfloat16) for _ in range(2))
    gamma, beta = (random((WIDTH,), jnp.float32) for _ in range(2))
    case = Case(
        jaxops.skip_layer_norm,
        lambda x, skip, *norm: plain.layer_norm(x + skip, *norm),
        (x, skip, gamma, beta),
        3 * x.nbytes,
    )
    # The gradients of x and skip are one array, which is returned once.
    return with_backward(case, 4 * x.nbytes, dropped=1) if backward else case


def bias_gelu(batch: int, length: int, backward: bool = False) -> Case:
    x, bias = random((batch * length, 4 * WIDTH), jnp.bfloat16), random((4 * WIDTH,), jnp.bfloat16)
    case = Case(
        jaxops.bias_gelu,
        lambda x, bias: jax.nn.gelu(x + bias, approximate=False),
        (x, bias),
        2 * x.nbytes,
    )
    return with_backward(case, 3 * x.nbytes) if backward else case


def interleaved(batch: int, length: int, **mtron: float) -> Case:
    x, skip = (random((WIDTH // 32, batch * length, 32), jnp.int8, 20) for _ in range(2))
    gamma, beta = (random((WIDTH,), jnp.float16) for _ in range(2))
    scales = {"dq_scale_in": 0.02, "dq_scale_skip": 0.03, "q_scale": 40.0} | mtron
    return Case(
        partial(jaxops.skip_layer_norm_interleaved, **scales),
        partial(plain.interleaved_layer_norm, scales=scales),
        (x, skip, gamma, beta),
        (3 + len(mtron)) * x.nbytes,
    )


def attention_update(batch: int, length: int) -> Case:
    parts, rows = 8, 4 * batch * length
    lse, go = random((parts, rows), jnp.float32), random((parts, rows, 64), jnp.bfloat16)
    moved = lse.nbytes + go.nbytes + go.nbytes / parts
    return Case(jaxops.attention_update, plain.merge, (lse, go), moved)


# Each with the batch of its large shape, at 512 tokens.
CASES: dict[str, tuple[Callable[[int, int], Case], int]] = {
    "disentangled_attention bf16": (scores, 32),
    "disentangled_attention float32": (partial(scores, dtype=jnp.float32), 32),
    "disentangled_attention bf16 +backward": (partial(scores, backward=True), 32),
    "embed_layer_norm bf16": (embeddings, 128),
    "bert_emb_layer_norm float32": (bert_embeddings, 128),
    "skip_layer_norm bf16": (skip_layer_norm, 128),
    "skip_layer_norm bf16 +backward": (partial(skip_layer_norm, backward=True), 128),
    "skip_layer_norm_interleaved HFace": (interleaved, 128),
    "skip_layer_norm_interleaved MTron": (partial(interleaved, q_skip_scale=24.0), 128),
    "bias_gelu bf16": (bias_gelu, 32),
    "bias_gelu bf16 +backward": (partial(bias_gelu, backward=True), 32),
    "attention_update bf16": (attention_update, 128),
}


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    rate = copy_rate()
    yield [
        f"Op (copy: {rate / 1e6:.2f} TB/s)",
        "Shape",
        "jaxops",
        "Plain JAX",
        "Floor",
        "Floor/ours",
    ]
    for name, (make, large_batch) in CASES.items():
        for batch, length in (large_batch, 512), (8, 512), (1, 128):
            if not wanted(f"{name} {batch}x{length}"):
                continue
            case = make(batch, length)
            ours, theirs = (microseconds(f, *case.arguments) for f in (case.ours, case.plain))
            floor = case.bytes_moved / rate
            times = (f"{time:.1f}" for time in (ours, theirs, floor))
            yield [name, f"{batch}x{length}", *times, f"{floor / ours:.1%}"]
