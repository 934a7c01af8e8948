"""From a list of strings to a NumPy array of embeddings, beside sentence-transformers."""

import functools
from collections.abc import Callable, Iterator

import corpora
from feeding import MINILM, checkpoint
from timing import ON_GPU, check_agreement, wall_time

from jaxops.text import Embedder


def rows() -> Iterator[tuple[str, str, list[str]]]:
    sentences, _ = corpora.sentences()
    if ON_GPU:
        yield "MiniLM-L6", "10,662 sentences", sentences
        yield "BERT-base", "5,000 articles", corpora.articles()
        yield "Qwen3-0.6B", "5,000 articles", corpora.articles()
    else:
        yield "MiniLM-L6", "2,000 sentences", sentences[:2000]
    yield "MiniLM-L6", "one sentence", sentences[:1]


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Text to embeddings, in ms", "Texts", "jaxops", "sentence-transformers", "Times faster"]
    from sentence_transformers import SentenceTransformer

    load = functools.cache(Embedder)
    for name, work, texts in rows():
        if not wanted(f"{name} {work}"):
            continue
        folder = MINILM if name == "MiniLM-L6" else checkpoint(name, MINILM)
        ours = load(folder).encode
        dtype = {"dtype": load(folder).dtype.name}
        model = SentenceTransformer(folder, model_kwargs=dtype)
        sides = [ours, *(functools.partial(model.encode, batch_size=size) for size in (32, 256))]
        check_agreement(ours(texts), sides[-1](texts))
        repeats = (3, 1, 1) if texts[1:] else (200,) * 3
        time, *theirs = (
            wall_time(f, texts, repeats=n) for f, n in zip(sides, repeats, strict=True)
        )
        yield [
            name,
            work,
            *(f"{t / 1e3:.{2 if t < 1e5 else 0}f}" for t in (time, min(theirs))),
            f"{min(theirs) / time:.3g}",
        ]
