"""From a list of strings to a NumPy array of embeddings, beside sentence-transformers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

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


def baselines(name: str, folder: str, dtype: str, count: int) -> list[Callable[[list[str]], Any]]:
    """sentence-transformers in the settings that may be its fastest for that many texts."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, model_kwargs={"dtype": dtype})
    if not ON_GPU or count == 1:
        return [functools.partial(model.encode, batch_size=size) for size in (32, 256)]
    import torch_text

    torch_text.unpad(model)
    if name == "Qwen3-0.6B":  # BERT is bound by the host, and gains nothing.
        torch_text.compile_layers(model)

    def encode(size: int, texts: list[str]) -> Any:
        """With one copy to the host, at the end, so that no batch waits for that."""
        return model.encode(texts, batch_size=size, convert_to_tensor=True).float().cpu().numpy()

    return [functools.partial(encode, size) for size in (128, 256, 1024)]


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Text to embeddings, in ms", "Texts", "jaxops", "sentence-transformers", "Times faster"]
    load = functools.cache(Embedder)
    for name, work, texts in rows():
        if not wanted(f"{name} {work}"):
            continue
        folder = MINILM if name == "MiniLM-L6" else checkpoint(name, MINILM)
        ours = load(folder).encode
        sides = baselines(name, folder, load(folder).dtype.name, len(texts))
        check_agreement(ours(texts), sides[-1](texts))
        time = wall_time(ours, texts, repeats=3 if texts[1:] else 200)
        theirs = [wall_time(side, texts, repeats=1 if texts[1:] else 200) for side in sides]
        yield [
            name,
            work,
            *(f"{t / 1e3:.{2 if t < 1e5 else 0}f}" for t in (time, min(theirs))),
            f"{min(theirs) / time:.3g}",
        ]
