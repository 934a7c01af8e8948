"""`max_sim` in bfloat16, beside an einsum, a maximum and a sum that write every similarity."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import plain
from timing import check_agreement, compared, microseconds, random

import jaxops

QUERY_LENGTH, DOCUMENT_LENGTH, WIDTH = 32, 256, 128
# Queries, documents, and whether the gradients are timed too.
ROWS = [(1, 10_000, False), (64, 2_000, False), (128, 256, True)]


def with_gradients(score: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *arrays: jnp.square(score(*arrays)).sum(), (0, 1))


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    baselines = ["Plain JAX", "Ours/plain", "With float32 similarities", "Ours/float32"]
    yield ["max_sim", "Queries x documents", "jaxops", *baselines]
    for queries, documents, backward in ROWS:
        name, shape = "forward and backward" if backward else "forward", f"{queries}x{documents}"
        if not wanted(f"{name} {shape}"):
            continue
        arrays = [
            random((*tokens, WIDTH), jnp.bfloat16)
            for tokens in ((queries, QUERY_LENGTH), (documents, DOCUMENT_LENGTH))
        ]
        scores = jaxops.max_sim, plain.max_sim, functools.partial(plain.max_sim, dtype=jnp.float32)
        found, *expected = (jax.jit(score)(*arrays) for score in scores)
        for each in expected:
            check_agreement(found, each)
        time, narrow, wide = (
            microseconds(with_gradients(score) if backward else score, *arrays) for score in scores
        )
        yield [*compared(name, shape, time, narrow), *compared(name, shape, time, wide)[-2:]]
