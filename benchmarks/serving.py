"""Wall times of the whole model. They come first, since CUPTI slows every later launch."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from model import WIDTH, WORDS, bert, compiled, encode, random_bert, random_deberta
from timing import compared, integers, random, wall_time

from jaxops.models import Predictor

ONE_TEXT = (1, 128)


def _one_text_and_bert(model: Any) -> list[float]:
    """The two take turns, since the host's speed drifts."""
    programs = [
        compiled(encode, model.deberta.for_inference(), integers(ONE_TEXT, WORDS)),
        compiled(bert, random_bert(), random((*ONE_TEXT, WIDTH), jnp.bfloat16)),
    ]
    turns = [[wall_time(*program, repeats=200) for program in programs] for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _packed_and_padded(model: Any) -> tuple[float, float]:
    """The wall time to classify 2048 texts of 16 to 256 tokens, by Predictor and padded to 512."""
    rng = np.random.default_rng(0)
    texts = [rng.integers(1, WORDS, length).tolist() for length in rng.integers(16, 257, 2048)]
    ids = np.array([text + [0] * (512 - len(text)) for text in texts], np.int32).reshape(
        -1, 32, 512
    )
    classify, *leaves, _ = compiled(
        lambda model, ids: model(ids, ids != 0).logits, model.for_inference(), ids[0]
    )
    predictor = Predictor(model, shapes=[(32, 512)])
    padded = wall_time(lambda: [classify(*leaves, batch) for batch in ids], repeats=1)
    return wall_time(predictor, texts, repeats=3), padded


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Wall time", "Shape", "jaxops", "Baseline", "Ours/baseline"]
    model = random_deberta()
    for name, shape, measure in [
        ("one text against BERT", "1x128", _one_text_and_bert),
        ("packed against padded", "2048 texts", _packed_and_padded),
    ]:
        if wanted(f"{name} {shape}"):
            yield compared(name, shape, *measure(model))
