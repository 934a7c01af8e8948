"""`max_sim` for lists of texts of any lengths, in blocks of a few fixed shapes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops.core.call import Implementation
from jaxops.ops.max_sim import max_sim

# A score is a sum over the query's tokens, so a longer query goes in pieces of this many.
_PIECE = 32
# A block has this many pieces of queries, or just one where there are few.
_PIECES = 32
# And documents of this many tokens in all, each padded to one power of two.
_TOKENS, _SHORTEST = 2**13, 32


def scores(
    queries: Sequence[np.ndarray],
    documents: Sequence[np.ndarray],
    device: Any,
    implementation: Implementation,
) -> np.ndarray:
    """float32 `[A, N]`, for texts that are each `[tokens, E]`. `warmup` covers one query."""
    places = [(i, at) for i, query in enumerate(queries) for at in range(0, len(query), _PIECE)]
    pieces = [queries[i][at : at + _PIECE] for i, at in places]
    count = _PIECES if len(queries) > 1 and len(pieces) > _PIECES // 4 else 1
    blocks = [
        _block(pieces[i : i + count], count, _PIECE, device) for i in range(0, len(pieces), count)
    ]
    owners = np.array([i for i, _ in places], int)

    total = np.zeros((len(queries), len(documents)), np.float32)
    lengths = np.array([_padded(len(document)) for document in documents])
    for length in np.unique(lengths).tolist() if blocks else ():
        alike, rows = np.flatnonzero(lengths == length), max(1, _TOKENS // length)
        for columns in np.split(alike, range(rows, len(alike), rows)):
            block = _block([documents[i] for i in columns], rows, length, device)
            found = np.concatenate([_max_sim(each, block, implementation) for each in blocks])
            np.add.at(total, (owners[:, None], columns), found[: len(pieces), : len(columns)])
    return total


def warmup(width: int, longest: int, device: Any, implementation: Implementation) -> None:
    """Compiles what one query needs, for documents of up to that many tokens."""
    lengths = {_padded(length) for length in range(longest + 1)}
    documents = [np.zeros((length, width), np.float32) for length in lengths]
    scores(documents[:1], documents, device, implementation)


def _padded(length: int) -> int:
    return max(_SHORTEST, 1 << (length - 1).bit_length())


def _block(texts: Sequence[np.ndarray], rows: int, length: int, device: Any) -> Any:
    """The vectors and the mask."""
    vectors = np.zeros((rows, length, texts[0].shape[1]), np.float32)
    mask = np.zeros((rows, length), bool)
    for row, text in enumerate(texts):
        vectors[row, : len(text)], mask[row, : len(text)] = text, True
    return jax.device_put((vectors, mask), device)


@jax.jit(static_argnums=2)
def _max_sim(queries: Any, documents: Any, implementation: Implementation) -> jax.Array:
    masks = {"query_mask": queries[1], "document_mask": documents[1]}
    return max_sim(queries[0], documents[0], **masks, implementation=implementation)
