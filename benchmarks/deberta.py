"""What DeBERTa's relative positions cost, in wall time beside our own BERT of the same size."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from encoders import bound, forward, forward_and_backward, in_turns, random_model
from timing import ON_GPU, compared, integers


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Wall time", "Shape", "DeBERTa-v3-base", "BERT-base", "DeBERTa/BERT"]
    models, ids = map(random_model, ("DeBERTa-v3-base", "BERT-base")), integers((32, 512), 30000)
    trained = list(models) if ON_GPU else []
    passes: dict[str, tuple[Any, list[Any]]] = {
        "forward": (forward, [model.for_inference() for model in trained]),
        "forward and backward": (forward_and_backward, trained),
    }
    with ThreadPoolExecutor() as pool:
        ready = {
            name: [pool.submit(bound, function, model, ids) for model in both]
            for name, (function, both) in passes.items()
            if both and wanted(f"{name} 32x512")
        }
    for name, programs in ready.items():
        sides = ((program.result(), jax.block_until_ready) for program in programs)
        yield compared(name, "32x512", *in_turns(*sides))
