"""Flash disentangled attention in bfloat16, beside cuDNN's attention with no position terms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from plain import cudnn
from timing import microseconds, random

import jaxops

SPAN = 256
SHAPES = ((128, 128), (32, 512), (8, 2048), (2, 8192))


@dataclass(frozen=True)
class Case:
    batch: int
    length: int
    variant: str = ""
    heads: int = 12
    head_dim: int = 64

    def __str__(self) -> str:
        return f"{self.batch}x{self.length} {self.variant}".strip()

    def arrays(self, dtype: Any = jnp.bfloat16) -> list[jax.Array]:
        """q, k, v, pos_q and pos_k."""
        tokens = (self.batch, self.length, self.heads, self.head_dim)
        return [random(shape, dtype) for shape in [tokens] * 3 + [(2 * SPAN, *tokens[2:])] * 2]

    def options(self) -> dict[str, Any]:
        position = np.arange(self.length) * np.ones((self.batch, 1), np.int32)
        lengths = np.random.default_rng(0).integers(32, self.length + 1, (self.batch, 1))
        variants: dict[str, dict[str, Any]] = {
            "all-ones mask": {"mask": np.ones_like(position)},
            "ragged": {"mask": (position < lengths).astype(np.int32)},
            "packed": {"mask": 1 + position // 100},
            "dropout": {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)},
            "repeatable": {"repeatable": True},
        }
        return variants.get(self.variant, {})


CASES = [
    *(Case(*shape) for shape in SHAPES),
    Case(1, 512),
    Case(32, 512, "head dim 128", heads=6, head_dim=128),
    *(Case(32, 512, variant) for variant in ("all-ones mask", "ragged", "packed", "repeatable")),
    *(Case(*shape, "dropout") for shape in SHAPES),
]


def attention_time(
    attend: Callable[..., Any], arrays: list[Any], backward: bool, **options: Any
) -> float:
    """The time of `attend(*arrays, **options)`, and of all its gradients if `backward`."""
    traced = {name: jnp.asarray(x) for name, x in options.items() if hasattr(x, "shape")}

    def run(traced: dict[str, Any], cotangent: jax.Array, *arrays: jax.Array) -> Any:
        function = partial(attend, **options | traced)
        if not backward:
            return function(*arrays)
        out, pull_back = jax.vjp(function, *arrays)
        return out, pull_back(cotangent)

    return microseconds(run, traced, random(arrays[0].shape, arrays[0].dtype), *arrays)


def table(wanted: Callable[[str], bool]) -> Iterator[list[str]]:
    yield ["Attention", "Shape", "jaxops", "mma.sync kernels", "cuDNN", "Ours/cuDNN"]
    for name, backward in ("forward", False), ("forward and backward", True):
        for case in CASES:
            if not wanted(f"{name} {case}") or (case.variant == "repeatable" and not backward):
                continue
            arrays, options = case.arrays(), case.options()
            ours = partial(attention_time, jaxops.flash_disentangled_attention, arrays, backward)
            times = [ours(**options), ours(**options, use_wgmma=False)]
            if options:
                yield [name, str(case), *(f"{time:.0f}" for time in times), "", ""]
                continue
            times.append(attention_time(cudnn, arrays[:3], backward))
            yield [name, str(case), *(f"{t:.0f}" for t in times), f"{times[0] / times[2]:.2f}"]
