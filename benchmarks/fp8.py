"""Wall times of whole encoders in FP8, beside our own bfloat16."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
from encoders import bound, forward, in_turns, random_model
from timing import ON_GPU, check_agreement, compared, integers

ROWS = [
    ("BERT-base", (32, 512)),
    ("DeBERTa-v3-base", (32, 512)),
    ("MiniLM-L6", (128, 128)),
    ("BERT-base", (1, 128)),
    ("SmolLM2-135M", (32, 512)),
    ("Qwen3-0.6B", (32, 512)),
]
# Users are refused FP8 for these, until its accuracy has been measured on their weights.
ONLY_TIMED = ("Qwen3-0.6B",)


def in_fp8(name: str) -> Any:
    model = random_model(name)
    allowed = mock.patch.object(type(model.config), "_suits_fp8", True)
    with allowed if name in ONLY_TIMED else contextlib.nullcontext():
        return model.for_inference(precision="fp8")


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Encoder, wall time", "Shape", "FP8", "bfloat16", "FP8/bfloat16"]
    ready = {}
    with ThreadPoolExecutor() as pool:
        for name, (batch, length) in ROWS * ON_GPU:
            if wanted(f"{name} {batch}x{length}"):
                models = in_fp8(name), random_model(name).for_inference()
                ids = integers((batch, length), 30000)
                programs = [pool.submit(bound, forward, model, ids) for model in models]
                label = name + ", timed only: FP8 is refused" * (name in ONLY_TIMED)
                ready[label, f"{batch}x{length}"] = programs
    for row, programs in ready.items():
        calls = [program.result() for program in programs]
        check_agreement(*(call()[0] for call in calls), 0.2)
        yield compared(*row, *in_turns(*((call, jax.block_until_ready) for call in calls)))
