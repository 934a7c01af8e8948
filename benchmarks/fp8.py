"""Wall times of whole encoders in FP8, beside our own bfloat16."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from encoders import bound, forward, in_turns, random_model
from timing import ON_GPU, check_agreement, compared, integers

ROWS = [
    ("BERT-base", (32, 512)),
    ("DeBERTa-v3-base", (32, 512)),
    ("MiniLM-L6", (128, 128)),
    ("BERT-base", (1, 128)),
]


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Encoder, wall time", "Shape", "FP8", "bfloat16", "FP8/bfloat16"]
    ready = {}
    with ThreadPoolExecutor() as pool:
        for name, (batch, length) in ROWS * ON_GPU:
            if wanted(f"{name} {batch}x{length}"):
                models = (random_model(name).for_inference(precision=p) for p in ("fp8", None))
                ids = integers((batch, length), 30000)
                programs = [pool.submit(bound, forward, model, ids) for model in models]
                ready[name, f"{batch}x{length}"] = programs
    for row, programs in ready.items():
        calls = [program.result() for program in programs]
        check_agreement(*(call()[0] for call in calls), 0.2)
        yield compared(*row, *in_turns(*((call, jax.block_until_ready) for call in calls)))
