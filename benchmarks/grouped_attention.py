"""`flash_attention` in bfloat16 with fewer heads of keys, beside cuDNN's with the same mask."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from attention import attention_time
from timing import check_agreement, compared, random

import jaxops

# Heads of queries, heads of keys, the head dim, and whether attention is causal.
QWEN3, GEMMA = (16, 8, 128, True), (3, 1, 256, False)
ROWS = [
    *((QWEN3, shape, False) for shape in ((128, 128), (32, 512), (2, 8192))),
    *((QWEN3, shape, True) for shape in ((32, 512), (2, 8192))),
    *((GEMMA, shape, False) for shape in ((32, 512), (8, 2048))),
]


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Grouped attention", "Shape", "jaxops", "cuDNN", "Ours/cuDNN"]
    for (heads, key_heads, width, is_causal), (batch, length), backward in ROWS:
        name = "forward and backward" if backward else "forward"
        shape = f"{batch}x{length}{' causal' * is_causal}, {heads} and {key_heads} heads of {width}"
        if not wanted(f"{name} {shape}"):
            continue
        arrays = [
            random((batch, length, count, width), jnp.bfloat16)
            for count in (heads, key_heads, key_heads)
        ]
        ours = partial(jaxops.flash_attention, is_causal=is_causal, implementation="cuda")
        cudnn = partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn")
        check_agreement(ours(*arrays), cudnn(*arrays))
        times = attention_time(ours, arrays, backward), attention_time(cudnn, arrays, backward)
        yield compared(name, shape, *times)
