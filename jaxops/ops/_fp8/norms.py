"""LayerNorms that give their rows twice: for the residual stream, and for the next GEMM."""

from typing import Any, NamedTuple

import jax

from jaxops.core.op import Op
from jaxops.core.portable import Definition
from jaxops.ops import embed_layer_norm, skip_layer_norm
from jaxops.ops._fp8.rounding import round_rows


class Normed(NamedTuple):
    """`out` is about `rounded * scales[..., None]`."""

    out: jax.Array
    rounded: jax.Array
    scales: jax.Array

    @classmethod
    def of(cls, hidden: "jax.Array | Normed") -> "Normed":
        return hidden if isinstance(hidden, Normed) else cls(hidden, *round_rows(hidden))


def also_rounded(definition: Definition) -> Definition:
    def extended(**arguments: Any) -> dict[str, jax.Array]:
        return Normed.of(definition(**arguments)["out"])._asdict()

    return extended


fp8_skip_layer_norm = Op("fp8_skip_layer_norm", also_rounded(skip_layer_norm.definition))
fp8_embed_layer_norm = Op("fp8_embed_layer_norm", also_rounded(embed_layer_norm.definition))
