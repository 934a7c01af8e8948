"""`max_sim` in bfloat16, beside an einsum, a maximum and a sum that write every similarity."""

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
    yield ["max_sim", "Queries x documents", "jaxops", "Plain JAX", "Ours/plain"]
    for queries, documents, backward in ROWS:
        name, shape = "forward and backward" if backward else "forward", f"{queries}x{documents}"
        if not wanted(f"{name} {shape}"):
            continue
        arrays = [
            random((*tokens, WIDTH), jnp.bfloat16)
            for tokens in ((queries, QUERY_LENGTH), (documents, DOCUMENT_LENGTH))
        ]
        both = jaxops.max_sim, plain.max_sim
        check_agreement(*(jax.jit(score)(*arrays) for score in both))
        times = (microseconds(with_gradients(f) if backward else f, *arrays) for f in both)
        yield compared(name, shape, *times)
