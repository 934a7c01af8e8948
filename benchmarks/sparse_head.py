"""The sparse head with its pooling in bfloat16, beside its GEMM alone."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from timing import ON_GPU, check_agreement, compared, microseconds, random

from jaxops._engine.sparse import compress
from jaxops._layers.batch import Batch
from jaxops._layers.sparse_head import WordLogits, largest_weights

TOKENS, WIDTH, WORDS = (16384, 768, 30528) if ON_GPU else (512, 64, 30528)
# As many places for texts as `SparseEmbedder` gives a batch.
PLACES = TOKENS // 14


def gemm(logits: WordLogits) -> jax.Array:
    return logits.vectors @ logits.table.T


def entries(logits: WordLogits, batch: Batch) -> jax.Array:
    return compress(largest_weights(logits, batch))


def plain(logits: WordLogits, length: int) -> jax.Array:
    by_text = gemm(logits).reshape(-1, length, WORDS)
    return jnp.log1p(jax.nn.relu(by_text.max(1).astype(jnp.float32) + logits.bias))


def texts_of(length: int) -> Batch:
    columns = np.arange(TOKENS, dtype=np.int32)[None]
    offsets = np.minimum(length * np.arange(PLACES + 1, dtype=np.int32), TOKENS)[None]
    arrays = columns, None, 1 + columns // length, columns % length, offsets
    return Batch.end_to_end(*jax.device_put(arrays))


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["The sparse head", "Texts x tokens", "jaxops", "Its GEMM alone", "Ours/GEMM"]
    for name, function in ("pooled", largest_weights), ("pooled and compressed", entries):
        for length in 512, 128, 32:
            if not wanted(f"{name} {(shape := f'{TOKENS // length}x{length}')}"):
                continue
            vectors = random((1, TOKENS, WIDTH), jnp.bfloat16)
            words = random((WORDS, WIDTH), jnp.bfloat16, WIDTH**-0.5)
            logits, batch = WordLogits(vectors, words, jnp.full(WORDS, -3.0)), texts_of(length)
            found = jax.jit(largest_weights)(logits, batch)[0, : TOKENS // length]
            check_agreement(found, jax.jit(plain, static_argnums=1)(logits, length))
            times = microseconds(function, logits, batch), microseconds(gemm, logits)
            yield compared(name, shape, *times)
