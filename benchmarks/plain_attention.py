"""`flash_attention` in bfloat16 with 12 heads, beside cuDNN's attention with no mask."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from attention import SHAPES, Case, attention_time
from plain import cudnn
from timing import check_agreement, compared, random

import jaxops


def rows() -> Iterator[tuple[Case, dict[str, Any], Case]]:
    """Our case with its options, and cuDNN's."""
    for case in *(Case(*shape) for shape in SHAPES), Case(128, 128, "head dim 32", head_dim=32):
        yield case, {}, case
    bias = {"distance_bias": random((12, 257), jnp.float32)}
    yield Case(32, 512, "bias of R = 128"), bias, Case(32, 512)
    yield Case(2, 8192, "window 64, cuDNN at 128x128"), {"window": 64}, Case(128, 128)
    for case in (Case(32, 512, variant) for variant in ("ragged", "packed", "dropout")):
        yield case, case.options(), Case(32, 512)


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Plain attention", "Shape", "jaxops", "cuDNN", "Ours/cuDNN"]
    for name, backward in ("forward", False), ("forward and backward", True):
        for case, options, theirs in rows():
            if not wanted(f"{name} {case}"):
                continue
            arrays = case.arrays()[:3]
            if not options and not backward:
                check_agreement(jaxops.flash_attention(*arrays), cudnn(*arrays))
            ours = attention_time(jaxops.flash_attention, arrays, backward, **options)
            yield compared(
                name, str(case), ours, attention_time(cudnn, theirs.arrays()[:3], backward)
            )
