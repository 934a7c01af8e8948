"""One `encode` of texts that the process has not seen, beside the model's own time for them."""

import functools
import json
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import corpora
import jax
from encoders import bound, forward, in_turns, random_model
from huggingface_hub import hf_hub_download
from timing import ON_GPU, integers

from jaxops.text import Embedder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# Each model, with the checkpoint whose tokenizer it gets.
ROWS = [
    ("MiniLM-L6", MINILM, "sentences", corpora.brown),
    ("MiniLM-L6", MINILM, "articles", corpora.reuters),
    ("BERT-base", MINILM, "articles", corpora.reuters),
    ("MiniLM-L6", MINILM, "Chinese sentences", corpora.chinese),
    ("MiniLM-L6 for 250,002 words", MULTILINGUAL, "sentences, Unigram", corpora.brown),
    ("MiniLM-L6 for 250,002 words", MULTILINGUAL, "Chinese sentences, Unigram", corpora.chinese),
]
_scratch = tempfile.TemporaryDirectory()


@functools.cache
def checkpoint(name: str, tokenizer: str) -> str:
    """Random weights, under a published tokenizer."""
    folder = Path(_scratch.name, name)
    random_model(name).save_pretrained(folder)
    add_tokenizer(str(folder), tokenizer)
    return str(folder)


def add_tokenizer(folder: str, tokenizer: str) -> None:
    """A published checkpoint's, with a limit of 512."""
    shutil.copy(hf_hub_download(tokenizer, "tokenizer.json"), folder)
    settings = json.loads(Path(hf_hub_download(tokenizer, "tokenizer_config.json")).read_bytes())
    settings["model_max_length"] = 512
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def warmed_up(folder: str) -> Embedder:
    """A new one for each row, so that it knows no word from the rows before."""
    embedder = Embedder(folder)
    embedder.warmup()
    embedder.encode(corpora.sentences()[0])
    return embedder


def token_time(embedder: Embedder) -> float:
    """The model's own microseconds for a token, at 128x128."""
    call = bound(forward, embedder.model, integers((128, 128), 30000))
    return in_turns((call, jax.block_until_ready))[0] / 128**2


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["From text, in ms", "Texts", "Tokens", "encode", "The model alone", "encode/model"]
    warnings.filterwarnings("ignore", ".* cut to max_length")
    for name, tokenizer, work, read in ROWS if ON_GPU else ():
        if not wanted(f"{name} {work}"):
            continue
        embedder, texts = warmed_up(checkpoint(name, tokenizer)), read()
        start = time.perf_counter()
        embedder.encode(texts)
        taken = 1e3 * (time.perf_counter() - start)
        tokens = embedder.prepare(texts).token_counts.sum()
        alone = tokens * token_time(embedder) / 1e3
        counts = f"{len(texts):,} {work}", f"{tokens:,}"
        yield [name, *counts, f"{taken:.0f}", f"{alone:.0f}", f"{taken / alone:.3g}"]
