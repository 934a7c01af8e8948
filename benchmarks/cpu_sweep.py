"""`Predictor` on the CPU beside transformers, for texts that lie just past our default shapes."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
from cpu_model import CAN_RUN, MODELS, theirs
from timing import check_agreement, wall_time

from jaxops.models import AutoModel, Predictor
from jaxops.models._serving import trimming

POINTS = (1, 8), (1, 257), (9, 65), (9, 257), (33, 129), (256, 8)


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Ours/transformers", "Shapes", *(f"{batch}x{length}" for batch, length in POINTS)]
    if not CAN_RUN:
        return
    for name, repository in (MODELS | {"ModernBERT-base": "answerdotai/ModernBERT-base"}).items():
        if not wanted(name):
            continue
        model, other = AutoModel.from_pretrained(repository), theirs(repository)
        default = Predictor(model)
        default.warmup()
        # Where a long job ends up, without the wait.
        with mock.patch.object(trimming, "_COMPILE_COST", 0):
            closer = Predictor(model)
        found = [ratios([default, closer], other, point) for point in POINTS]
        for kind, row in zip(("default", "closer"), zip(*found, strict=True), strict=True):
            yield [name, kind, *row]


def ratios(
    predictors: list[Predictor], other: Callable[[np.ndarray], Any], shape: tuple[int, int]
) -> list[str]:
    ids = np.random.default_rng(0).integers(1, 30_000, shape)
    expected = other(ids)
    for predictor in predictors:
        check_agreement(predictor(ids), expected, 1e-4)
    baseline, *times = (wall_time(side, ids, repeats=5) for side in (other, *predictors))
    return [f"{time / baseline:.2f}" for time in times]
