"""Pretrained encoders in float32 on the CPU, beside transformers if that is installed."""

import importlib.util
from collections.abc import Callable, Iterator

import numpy as np
from encoders import bound, forward
from timing import ON_GPU, check_agreement, compared, wall_time

from jaxops.models import AutoModel

MODELS = {
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT-base": "google-bert/bert-base-uncased",
    "DeBERTa-v3-xsmall": "cross-encoder/nli-deberta-v3-xsmall",
}


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Model on the CPU, in ms", "Shape", "jaxops", "transformers", "Ours/transformers"]
    if ON_GPU or not importlib.util.find_spec("transformers"):
        return
    import torch
    import transformers

    for name, repository in MODELS.items():
        for batch, length in (8, 128), (1, 512):
            if not wanted(f"{name} {batch}x{length}"):
                continue
            ids = np.random.default_rng(0).integers(1, 30_000, (batch, length))
            ours = bound(forward, AutoModel.from_pretrained(repository).for_inference(), ids)
            theirs = transformers.AutoModel.from_pretrained(repository)
            with torch.inference_mode():
                check_agreement(ours()[0], theirs(torch.tensor(ids)).last_hidden_state, 1e-4)
                times = wall_time(ours, repeats=5), wall_time(theirs, torch.tensor(ids), repeats=5)
            yield compared(name, f"{batch}x{length}", *(t / 1e3 for t in times))
