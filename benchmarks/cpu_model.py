"""Pretrained encoders in float32 on the CPU, beside transformers if that is installed."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from encoders import bound, forward
from timing import ON_GPU, check_agreement, compared, wall_time

from jaxops.models import AutoModel

MODELS = {
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT-base": "google-bert/bert-base-uncased",
    "DeBERTa-v3-xsmall": "cross-encoder/nli-deberta-v3-xsmall",
}
CAN_RUN = not ON_GPU and importlib.util.find_spec("transformers") is not None


def theirs(repository: str) -> Callable[[np.ndarray], Any]:
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(repository, dtype=torch.float32)
    return torch.inference_mode()(lambda ids: model(torch.from_numpy(ids))[0].numpy())


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Model on the CPU, in ms", "Shape", "jaxops", "transformers", "Ours/transformers"]
    if not CAN_RUN:
        return
    for name, repository in MODELS.items():
        for batch, length in (8, 128), (1, 512):
            if not wanted(f"{name} {batch}x{length}"):
                continue
            ids = np.random.default_rng(0).integers(1, 30_000, (batch, length))
            ours = bound(forward, AutoModel.from_pretrained(repository).for_inference(), ids)
            other = theirs(repository)
            check_agreement(ours()[0], other(ids), 1e-4)
            times = wall_time(ours, repeats=5), wall_time(other, ids, repeats=5)
            yield compared(name, f"{batch}x{length}", *(t / 1e3 for t in times))
