"""Each family's classifier beside transformers', from ids on the host to logits on the host."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from encoders import random_model
from timing import ON_GPU, check_agreement, wall_time

from jaxops._engine.ladder import Ladder
from jaxops.models import AutoModelForSequenceClassification, Predictor

# Most lie just past one of our sizes, where padding costs the most.
BATCHES = 1, 3, 9, 33, 47, 256
LENGTHS = {
    "BERT-base": (8, 129, 200, 257, 512),
    "DeBERTa-v3-base": (8, 129, 257, 512),
    "ModernBERT-base": (8, 129, 257, 513, 2049, 8192),
}
MOST_TOKENS = 2**18

Classify = Callable[[Any], Any]


def ours(model: Any, longest: int) -> Classify:
    """Texts past 512 tokens need shapes of their own. These are the text classes'."""
    shapes = [(1, size.length) for size in Ladder.flat("gpu", longest, 1).sizes]
    predictor = Predictor(model, shapes if longest > 512 else None)
    predictor.warmup()
    return lambda ids: np.stack(predictor(ids))


def theirs(model: Any) -> Classify:
    import torch
    import transformers
    from torch_encoders import loaded_as

    loaded = loaded_as(transformers.AutoModelForSequenceClassification, model)

    @torch.inference_mode()
    def classify(ids: np.ndarray) -> Any:
        return loaded(torch.from_numpy(ids).cuda()).logits.float().cpu().numpy()

    return classify


def ratio(mine: Classify, other: Classify, batch: int, length: int) -> str:
    if batch * length > MOST_TOKENS:
        return ""
    ids = np.random.default_rng(0).integers(1, 30_000, (batch, length))
    return f"{wall_time(mine, ids, repeats=3) / wall_time(other, ids, repeats=3):.2f}"


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Ours/transformers", "Tokens", "1 text", *map(str, BATCHES[1:])]
    names = [name for name in LENGTHS if ON_GPU and wanted(name)]
    models = {name: random_model(name, AutoModelForSequenceClassification) for name in names}
    with ThreadPoolExecutor() as pool:
        ready = {name: pool.submit(ours, models[name], max(LENGTHS[name])) for name in names}
        baselines = {name: theirs(model) for name, model in models.items()}
    for name in names:
        sides = ready[name].result(), baselines[name]
        ids = np.random.default_rng(0).integers(1, 30_000, (64, 64))
        check_agreement(*(side(ids) for side in sides), 0.1)
        for length in LENGTHS[name]:
            yield [name, str(length), *(ratio(*sides, batch, length) for batch in BATCHES)]
