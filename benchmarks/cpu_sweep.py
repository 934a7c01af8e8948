"""`Predictor` on the CPU beside transformers, after `warmup()`, at sizes that fit it badly."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from timing import ON_GPU, check_agreement, wall_time

from jaxops.models import AutoModel, Predictor

MODELS = {
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT-base": "google-bert/bert-base-uncased",
    "DeBERTa-v3-xsmall": "cross-encoder/nli-deberta-v3-xsmall",
    "ModernBERT-base": "answerdotai/ModernBERT-base",
}
POINTS = (1, 8), (1, 257), (9, 65), (9, 257), (33, 129), (256, 8)


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Ours/transformers", *(f"{batch}x{length}" for batch, length in POINTS)]
    if ON_GPU or not importlib.util.find_spec("transformers"):
        return
    for name, repository in MODELS.items():
        if not wanted(name):
            continue
        model, other = AutoModel.from_pretrained(repository), theirs(repository)
        predictor = Predictor(model)
        predictor.warmup()
        yield [name, *(ratio(predictor, other, point) for point in POINTS)]


def theirs(repository: str) -> Callable[[np.ndarray], Any]:
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(repository, dtype=torch.float32)
    return torch.inference_mode()(lambda ids: model(torch.from_numpy(ids))[0].numpy())


def ratio(ours: Predictor, other: Callable[[np.ndarray], Any], shape: tuple[int, int]) -> str:
    ids = np.random.default_rng(0).integers(1, 30_000, shape)
    check_agreement(ours(ids), other(ids), 1e-4)
    return f"{wall_time(ours, ids, repeats=5) / wall_time(other, ids, repeats=5):.2f}"
