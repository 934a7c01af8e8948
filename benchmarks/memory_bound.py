"""The ops that memory bandwidth limits, beside plain JAX and the time to move their bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain
from jax.stages import Compiled
from timing import check_agreement, copy_rate, integers, microseconds, random

import jaxops

HEAD_DIM, SPAN = 64, 256
# The ops of decoder-style models are timed at the sizes of Qwen3-0.6B.
QWEN_WIDTH, QWEN_HEADS = 1024, (16, 128)


@dataclass(frozen=True)
class Point:
    batch: int
    length: int
    width: int = 768
    dtype: Any = jnp.bfloat16
    words: int = 128_100

    @property
    def tokens(self) -> int:
        return self.batch * self.length


@dataclass
class Case:
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: tuple[Any, ...]
    bytes_moved: float = 0
    backward_bytes: float = 0
    # An argument whose gradient is the same array as another's, and so is not returned.
    twin: int | None = None

    def times(self) -> tuple[float, float]:
        """Ours and plain JAX's, once their first results are seen to agree."""
        sides = [f if isinstance(f, Compiled) else jax.jit(f) for f in (self.ours, self.plain)]
        check_agreement(*(np.ravel(jax.tree.leaves(side(*self.arguments))[0]) for side in sides))
        ours, theirs = (microseconds(side, *self.arguments) for side in sides)
        return ours, theirs

    def with_backward(self) -> "Case":
        """Adds the gradients of the float arguments, through the first result."""
        wrt = [
            index
            for index, x in enumerate(self.arguments)
            if jnp.issubdtype(x.dtype, jnp.floating) and index != self.twin
        ]

        def both(function: Callable[..., Any], cotangent: jax.Array, *arguments: Any) -> Any:
            out, pull_back = jax.vjp(lambda *xs: jax.tree.leaves(function(*xs))[0], *arguments)
            gradients = pull_back(cotangent.reshape(out.shape))
            return out, [gradients[index] for index in wrt]

        out = jax.tree.leaves(jax.eval_shape(self.plain, *self.arguments))[0]
        arguments = (random(out.shape, out.dtype), *self.arguments)
        total = self.bytes_moved + self.backward_bytes
        return Case(partial(both, self.ours), partial(both, self.plain), arguments, total)


def scores(at: Point) -> Case:
    rows = (at.batch * at.width // HEAD_DIM, at.length)
    c2c = random((*rows, at.length), at.dtype)
    c2p, p2c = (random((*rows, 2 * SPAN), at.dtype) for _ in range(2))
    slots, query = plain.slots_by_distance(at.length, at.length, SPAN), np.arange(at.length)
    share_read = (slots[query + at.length - 1] - slots[query] + 1).mean() / (2 * SPAN)
    return Case(
        partial(jaxops.disentangled_attention, span=SPAN, factor=0.07),
        partial(plain.scores, factor=0.07),
        (c2c, c2p, p2c),
        2 * c2c.nbytes + 2 * share_read * c2p.nbytes,
        2 * c2c.nbytes + 2 * c2p.nbytes,
    )


def _embedding_weights(at: Point, dtype: Any) -> list[jax.Array]:
    return [random((*rows, at.width), dtype) for rows in [(at.words,), (2,), (at.length,), (), ()]]


def embeddings(at: Point) -> Case:
    def ours(ids: Any, type_ids: Any, word: Any, types: Any, position: Any, *norm: Any) -> Any:
        return jaxops.embed_layer_norm(
            ids, word, *norm, type_ids=type_ids, type_table=types, position_table=position
        )

    def theirs(ids: Any, type_ids: Any, word: Any, types: Any, position: Any, *norm: Any) -> Any:
        return plain.layer_norm(word[ids] + types[type_ids] + position, *norm)

    ids = [integers((at.batch, at.length), end) for end in (at.words, 2)]
    weights = _embedding_weights(at, at.dtype)
    return Case(ours, theirs, (*ids, *weights), 2 * at.tokens * at.width * 2)


def bert_embeddings(at: Point) -> Case:
    def ours(ids: Any, type_ids: Any, mask: Any, *weights: Any) -> Any:
        tables = "word_embeddings", "token_type_embeddings", "position_embeddings"
        named = dict(zip((*tables, "gamma", "beta"), weights, strict=True))
        return jaxops.bert_emb_layer_norm(ids, type_ids, mask, **named)

    def theirs(ids: Any, type_ids: Any, mask: Any, *weights: Any) -> Any:
        word, types, position, *norm = weights
        lengths = jnp.where(mask == 0, jnp.arange(at.length)[:, None], at.length).min(0)
        return plain.layer_norm(word[ids] + types[type_ids] + position[:, None], *norm), lengths

    ids = [integers((at.length, at.batch), end) for end in (at.words, 2, 2)]
    weights = _embedding_weights(at, jnp.float32)
    return Case(ours, theirs, (*ids, *weights), 2 * at.tokens * at.width * 4)


def skip_layer_norm(at: Point) -> Case:
    x, skip = (random((at.tokens, at.width), at.dtype) for _ in range(2))
    gamma, beta = (random((at.width,), jnp.float32) for _ in range(2))
    return Case(
        jaxops.skip_layer_norm,
        lambda x, skip, *norm: plain.layer_norm(x + skip, *norm),
        (x, skip, gamma, beta),
        3 * x.nbytes,
        4 * x.nbytes,
        twin=1,
    )


def skip_rms_norm(at: Point) -> Case:
    def ours(x: jax.Array, skip: jax.Array, gamma: jax.Array) -> Any:
        return jaxops.rms_norm(x, gamma, skip=skip, return_sum=True)

    def theirs(x: jax.Array, skip: jax.Array, gamma: jax.Array) -> Any:
        return plain.rms_norm(x + skip, gamma), x + skip

    x, skip = (random((at.tokens, QWEN_WIDTH), at.dtype) for _ in range(2))
    return Case(ours, theirs, (x, skip, random((QWEN_WIDTH,), jnp.float32)), 4 * x.nbytes)


def rms_norm(at: Point, shape: tuple[int, ...] = (QWEN_WIDTH,)) -> Case:
    x, gamma = random((at.tokens, *shape), at.dtype), random(shape[-1:], jnp.float32)
    return Case(jaxops.rms_norm, plain.rms_norm, (x, gamma), 2 * x.nbytes, 3 * x.nbytes)


def rotary(at: Point, heads: tuple[int, int] = QWEN_HEADS) -> Case:
    x = random((at.batch, at.length, *heads), at.dtype)
    frequencies = 1e6 ** -np.linspace(0, 1, heads[1] // 2, endpoint=False, dtype=np.float32)
    return Case(
        partial(jaxops.rotary, frequencies=frequencies),
        partial(plain.rotary, frequencies=frequencies),
        (x, integers((at.batch, at.length), at.length)),
        2 * x.nbytes,
        2 * x.nbytes,
    )


def bias_gelu(at: Point) -> Case:
    x, bias = random((at.tokens, 4 * at.width), at.dtype), random((4 * at.width,), at.dtype)
    return Case(
        jaxops.bias_gelu,
        lambda x, bias: jax.nn.gelu(x + bias, approximate=False),
        (x, bias),
        2 * x.nbytes,
        3 * x.nbytes,
    )


def interleaved(at: Point, **mtron: float) -> Case:
    x, skip = (random((at.width // 32, at.tokens, 32), jnp.int8, 20) for _ in range(2))
    gamma, beta = (random((at.width,), jnp.float16) for _ in range(2))
    scales = {"dq_scale_in": 0.02, "dq_scale_skip": 0.03, "q_scale": 40.0} | mtron
    return Case(
        partial(jaxops.skip_layer_norm_interleaved, **scales),
        partial(plain.interleaved_layer_norm, scales=scales),
        (x, skip, gamma, beta),
        (3 + len(mtron)) * x.nbytes,
    )


def attention_update(at: Point) -> Case:
    parts, rows = 8, at.tokens * at.width // (3 * HEAD_DIM)
    lse, go = random((parts, rows), jnp.float32), random((parts, rows, HEAD_DIM), at.dtype)
    moved = lse.nbytes + go.nbytes + go.nbytes / parts
    return Case(jaxops.attention_update, plain.merge, (lse, go), moved)


# Each with the batch of its large shape, at 512 tokens.
CASES: dict[str, tuple[Callable[[Point], Case], int]] = {
    "disentangled_attention bf16": (scores, 32),
    "disentangled_attention float32": (lambda at: scores(replace(at, dtype=jnp.float32)), 32),
    "disentangled_attention bf16 +backward": (lambda at: scores(at).with_backward(), 32),
    "embed_layer_norm bf16": (embeddings, 128),
    "bert_emb_layer_norm float32": (bert_embeddings, 128),
    "skip_layer_norm bf16": (skip_layer_norm, 128),
    "skip_layer_norm bf16 +backward": (lambda at: skip_layer_norm(at).with_backward(), 128),
    "skip_layer_norm_interleaved HFace": (interleaved, 128),
    "skip_layer_norm_interleaved MTron": (partial(interleaved, q_skip_scale=24.0), 128),
    "rms_norm bf16 with skip and sum": (skip_rms_norm, 128),
    "rms_norm bf16": (rms_norm, 128),
    "rms_norm bf16 +backward": (lambda at: rms_norm(at).with_backward(), 128),
    "rms_norm bf16 of each head": (partial(rms_norm, shape=QWEN_HEADS), 128),
    "rotary bf16": (rotary, 128),
    "rotary bf16 +backward": (lambda at: rotary(at).with_backward(), 128),
    "rotary bf16 with 3 heads of 256": (partial(rotary, heads=(3, 256)), 128),
    "bias_gelu bf16": (bias_gelu, 32),
    "bias_gelu bf16 +backward": (lambda at: bias_gelu(at).with_backward(), 32),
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
            case = make(Point(batch, length))
            ours, theirs = case.times()
            floor = case.bytes_moved / rate
            times = (f"{time:.1f}" for time in (ours, theirs, floor))
            yield [name, f"{batch}x{length}", *times, f"{floor / ours:.1%}"]
