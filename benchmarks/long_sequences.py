"""What splitting the keys costs or saves on one GPU, in bfloat16 with 12 heads of 64."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from timing import compared, microseconds, random

import jaxops
from jaxops import ring
from jaxops.ops.flash_disentangled_attention import op

HEAD, SPAN = (12, 64), 256
LENGTH, BLOCKS = 32_768, 8
FEW_QUERIES, MANY_KEYS = 64, 65_536


def arrays(queries: int, keys: int) -> list[jax.Array]:
    """q, k, v, pos_q and pos_k."""
    shapes = [(1, queries), (1, keys), (1, keys), (2 * SPAN,), (2 * SPAN,)]
    return [random((*shape, *HEAD), jnp.bfloat16) for shape in shapes]


def ring_steps(
    q: jax.Array, k: list[jax.Array], v: list[jax.Array], pos_q: jax.Array, pos_k: jax.Array
) -> jax.Array:
    """What a device of a ring computes, with every block of keys already in its memory."""
    total = None
    for index, (keys, values) in enumerate(zip(k, v, strict=True)):
        given = {"q": q, "k": keys, "v": values, "pos_q": pos_q, "pos_k": pos_k}
        offsets = {"q_offset": 0, "k_offset": index * keys.shape[1]}
        options, inputs = op.read(**given, **offsets, implementation=None)
        total = ring._forward_step(options, total, inputs, is_last=index == len(k) - 1)
    assert total is not None
    return total[0]["out"]


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Long sequences", "Queries x keys", "Split", "Unsplit", "Split/unsplit"]
    unsplit = partial(jaxops.flash_disentangled_attention, key_splits=1)

    name, shape = f"ring steps over {BLOCKS} blocks", f"{LENGTH}x{LENGTH}"
    if wanted(f"{name} {shape}"):
        q, k, v, *tables = whole = arrays(LENGTH, LENGTH)
        blocks = (jnp.split(x, BLOCKS, axis=1) for x in (k, v))
        steps_time = microseconds(ring_steps, q, *blocks, *tables)
        yield compared(name, shape, steps_time, microseconds(unsplit, *whole))

    name, shape = "key splitting", f"{FEW_QUERIES}x{MANY_KEYS}"
    if wanted(f"{name} {shape}"):
        whole = arrays(FEW_QUERIES, MANY_KEYS)
        split_time = microseconds(jaxops.flash_disentangled_attention, *whole)
        yield compared(name, shape, split_time, microseconds(unsplit, *whole))
