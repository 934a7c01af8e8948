"""Trains an embedder to find each anchor's positive among all documents of its batch."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.core.arguments import is_count
from jaxops.text import Embedder
from jaxops.text.training import is_sequence
from jaxops.train._base import Name, load
from jaxops.train._examples import check_variety, each, read_columns, read_text
from jaxops.train._loop import fit
from jaxops.train._objective import Metrics, Objective, Tokens, firsts_of
from jaxops.train._options import Options

# Cosines are multiplied by this, the inverse of the temperature.
_SCALE = 20
# Anchors that are compared with all documents at once, in scoring.
_BLOCK = 1024


def embedder(
    name: Name,
    anchors: Iterable[str],
    positives: Iterable[str],
    negatives: Iterable[str] | Iterable[Sequence[str]] | None = None,
    dimensions: Iterable[int] | None = None,
    **options: Any,
) -> Embedder:
    """Trains an `Embedder`, which keeps the checkpoint's pooling, Dense layers and prompts.

    Args:
        name: a repository on the Hugging Face Hub, or a folder.
        anchors: such as queries. They are trained under the checkpoint's prompt for those.
        positives: for each anchor, a document that goes with it.
        negatives: for each anchor, one that does not, or a list of as many as the others have.
        dimensions: the lengths to which vectors may be cut. The loss is summed over them.
        **options: see `Options`.
    """
    settings = Options(**options)
    hard = {} if negatives is None else {"negatives": negatives}
    examples = _read_examples(*read_columns(anchors=anchors, positives=positives, **hard))
    if not examples[0][2:]:
        check_variety("positive", (positive for _, positive in examples))
        check_variety("anchor", (anchor for anchor, _ in examples))
        if settings.batch_size < 2:
            raise ValueError("batch_size must be at least 2, since there are no other negatives.")
    task, _ = load(Embedder, name, settings)
    widths = _read_dimensions(dimensions, task.dimension)
    tokens, texts, contents = _tokenised(task, examples)
    relevant = {anchor: [anchor] for anchor in contents[:, 0].tolist()}
    for anchor, positive in contents[:, :2].tolist():
        relevant[anchor].append(positive)

    def score(vectors: np.ndarray, chosen: np.ndarray) -> Metrics:
        return _recalls(task.similarity, vectors[..., : task.dimension], contents[chosen], relevant)

    objective = Objective(
        tokens=tokens,
        texts=texts,
        targets=contents,
        loss=functools.partial(_loss, widths),
        score=score,
        summary=f"Hard negatives for each anchor: {texts.shape[1] - 2}. Anchors get the prompt "
        f"{task.prompt_for('query')!r}, and the rest {task.prompt_for('document')!r}.",
        originals=firsts_of(map(frozenset, contents[:, :2].tolist())),
        settings={"dimensions": widths},
    )
    return fit(task, objective, settings)


def _read_examples(*columns: list[Any]) -> list[tuple[str, ...]]:
    """Each one's anchor, positive and negatives."""
    counts: list[int] = []

    def read(anchor: Any, positive: Any, negatives: Any = ()) -> tuple[str, ...]:
        texts = read_text(anchor, "the anchor"), read_text(positive, "the positive")
        listed = negatives if is_sequence(negatives) else [negatives]
        others = [read_text(text, "the negative") for text in listed]
        counts.append(len(others))
        if counts[-1] != counts[0]:
            raise ValueError(f"it has {counts[-1]} negatives, but the first has {counts[0]}")
        if positive in others:
            raise ValueError("its positive is also its negative")
        return (*texts, *others)

    return each(read, *columns)


def _read_dimensions(dimensions: Any, width: int) -> list[int]:
    if dimensions is None:
        return [width]
    listed = list(dimensions) if isinstance(dimensions, Iterable) else []
    if not listed or not all(is_count(each) and each <= width for each in listed):
        raise ValueError(
            f"dimensions must list integers from 1 to {width}, which is the length of this "
            f"model's vectors, but is {dimensions!r}."
        )
    return sorted({*map(int, listed)})


def _tokenised(
    task: Embedder, examples: list[tuple[str, ...]]
) -> tuple[Tokens, np.ndarray, np.ndarray]:
    """The distinct texts, `[N, K]` indices of those, and as many numbers for their contents.

    Texts have the same content if they are equal but for their prompts, or have the same tokens.
    """
    queries = dict.fromkeys(anchor for anchor, *_ in examples)
    documents = dict.fromkeys(text for _, *texts in examples for text in texts)
    of_query = {text: index for index, text in enumerate(queries)}
    of_document = {text: index for index, text in enumerate(documents, len(queries))}
    texts = np.array(
        [[of_query[anchor], *map(of_document.get, rest)] for anchor, *rest in examples]
    )
    tokens = Tokens.of(
        task, ([*queries], {"prompt_name": "query"}), ([*documents], {"prompt_name": "document"})
    )
    # An anchor that is a document too goes by that document's number.
    names = np.array([of_document.get(x) or of_query[x] for x in (*queries, *documents)])
    return tokens, texts, tokens.originals()[names[texts]]


def _loss(widths: list[int], vectors: jax.Array, texts: jax.Array, is_real: jax.Array) -> jax.Array:
    """`vectors` are `[B, K, width]`, and equal `texts`, `[B, K]`, have equal numbers.

    The batch is whole here, so every device's documents are negatives for each anchor.
    """
    count, each_has = texts.shape[0], texts.shape[1] - 1
    is_own = each_has * jnp.arange(count)[:, None] == jnp.arange(count * each_has)[None]
    # An anchor may come again with another positive. No repeat of any of them is its negative.
    first_with_anchor = (texts[:, :1] == texts[None, :, 0]).argmax(1)
    is_equal = jnp.int32(texts[:, 1:2] == texts[:, 1:].reshape(1, -1))
    is_repeat = jax.ops.segment_max(is_equal, first_with_anchor, count)[first_with_anchor] > 0
    is_repeat |= texts[:, :1] == texts[:, 1:].reshape(1, -1)  # Nor is the anchor itself.
    is_candidate = is_own | (~is_repeat & is_real.repeat(each_has)[None])

    def at(width: int) -> jax.Array:
        cut = vectors[..., :width]
        units = cut * jax.lax.rsqrt(jnp.maximum(jnp.square(cut).sum(2, keepdims=True), 1e-24))
        documents = units[:, 1:].reshape(-1, width)
        scores = _SCALE * jnp.matmul(units[:, 0], documents.T, precision="highest")
        return jax.nn.logsumexp(scores, 1, where=is_candidate) - scores.sum(1, where=is_own)

    return jnp.stack([*map(at, widths)]).sum(0).mean(where=is_real)


def _recalls(
    similarity: Any, vectors: np.ndarray, texts: np.ndarray, relevant: dict[int, list[int]]
) -> Metrics:
    """How often the positive is among the nearest of all these documents. It loses any tie.

    Documents that are `relevant` to its anchor too do not count against it.
    """
    numbers, firsts, columns = np.unique(texts[:, 1:], return_index=True, return_inverse=True)
    documents = vectors[:, 1:].reshape(-1, vectors.shape[2])[firsts]
    blocks = np.split(vectors[:, 0], range(_BLOCK, len(texts), _BLOCK))
    rows = (scores for block in blocks for scores in similarity(block, documents))
    ahead = [
        np.isin(numbers[scores >= scores[column]], relevant[anchor], invert=True).sum()
        for scores, anchor, column in zip(rows, texts[:, 0].tolist(), columns[:, 0], strict=True)
    ]
    return {f"recall_at_{k}": float(np.mean(np.array(ahead) < k)) for k in (1, 10)}
