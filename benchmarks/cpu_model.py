"""A pretrained DeBERTa in float32 on the CPU, beside transformers if that is installed."""

import importlib.util
from collections.abc import Callable, Iterator

import jax
import numpy as np
from timing import ON_GPU, wall_time

from jaxops.models import DebertaForSequenceClassification

MODEL = "cross-encoder/nli-deberta-v3-small"


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Model on the CPU, in ms", "Shape", "jaxops", "transformers", "Ours/transformers"]
    if ON_GPU or not importlib.util.find_spec("transformers"):
        return
    import torch
    import transformers

    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    leaves, tree = jax.tree.flatten(
        DebertaForSequenceClassification.from_pretrained(MODEL).for_inference()
    )
    ours = jax.jit(lambda ids, *leaves: jax.tree.unflatten(tree, leaves)(ids).logits)
    for batch, length in (8, 128), (1, 512):
        if wanted(f"forward {batch}x{length}"):
            ids = np.random.default_rng(0).integers(1, 100_000, (batch, length))
            with torch.inference_mode():
                times = (
                    wall_time(ours, ids, *leaves, repeats=5),
                    wall_time(theirs, torch.tensor(ids), repeats=5),
                )
            yield [
                "forward",
                f"{batch}x{length}",
                *(f"{t / 1e3:.0f}" for t in times),
                f"{times[0] / times[1]:.2f}",
            ]
