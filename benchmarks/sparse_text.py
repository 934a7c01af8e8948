"""From a list of strings to sparse vectors on the host, beside sentence-transformers."""

import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import corpora
from encoders import random_model
from feeding import MINILM, add_tokenizer
from timing import ON_GPU, check_agreement, wall_time

from jaxops.models import AutoModelForMaskedLM
from jaxops.text import SparseEmbedder

NAME, ARTICLES = ("BERT-base", 5000) if ON_GPU else ("MiniLM-L6", 4)
# Of the decoder's bias, so that few entries are above zero, as in a trained model.
SHIFT = -2.2 if ON_GPU else -1.4


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    title = "Text to sparse vectors, in ms"
    yield [title, "Texts", "Entries a text", "jaxops", "sentence-transformers", "Times faster"]
    if not wanted(f"{NAME} {(work := f'{ARTICLES:,} articles')}"):
        return
    from sentence_transformers import SparseEncoder

    warnings.filterwarnings("ignore", ".* cut to max_length")
    model, texts = random_model(NAME, AutoModelForMaskedLM), corpora.articles()[:ARTICLES]
    model.cls["predictions"].bias[...] += SHIFT
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        add_tokenizer(folder, MINILM)
        ours = SparseEmbedder(folder).encode
        theirs = SparseEncoder(folder, model_kwargs={"dtype": "float16" if ON_GPU else "float32"})
    if ON_GPU:
        import torch_text

        torch_text.unpad(theirs)

    def encode(size: int, texts: list[str]) -> Any:
        return theirs.encode(texts, batch_size=size).cpu()

    sides = [functools.partial(encode, size) for size in (128, 256)]
    check_agreement(ours(texts[:64]).toarray(), sides[0](texts[:64]).to_dense())
    time = wall_time(ours, texts, repeats=3)
    baseline = min(wall_time(side, texts, repeats=1) for side in sides)
    figures = ours(texts).nnz / len(texts), time / 1e3, baseline / 1e3
    yield [NAME, work, *(f"{x:.0f}" for x in figures), f"{baseline / time:.3g}"]
