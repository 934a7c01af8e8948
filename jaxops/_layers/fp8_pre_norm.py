"""Llama's block for inference, whose four GEMMs take e4m3 operands.

Its activations have outliers far above 448, so they need scales, and a GEMM's tile sees too little
of a row to find one. The weights bound each channel instead. A normalised row has a known length,
and a dot product is at most the product of two lengths. Each channel is scaled to put its bound at
448, and the next GEMM's weights undo that. So nothing overflows and nothing is calibrated.
"""

import math
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.activations import gate_of
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.fp8 import Fp8Linear, Weights, joined_for_fp8
from jaxops._layers.norm import RMSNorm
from jaxops._layers.pattern import Pattern
from jaxops._layers.pre_norm import GatedMlp, GroupedAttention, PreNormBlock, SublayerOutput
from jaxops._layers.projections import all_gather
from jaxops._layers.selection import ALL_TOKENS, Selection
from jaxops._layers.settings import Settings
from jaxops.ops._attention.arguments import mask_pair
from jaxops.ops._fp8.pre_norm import (
    fp8_dense_gated,
    fp8_dense_heads,
    fp8_flash_attention,
    fp8_pre_norm,
)
from jaxops.ops._fp8.rounding import LARGEST
from jaxops.ops._numerics import widen

T = TypeVar("T")

# A channel that is nearly dead counts as having this bound, so that float16 holds its scaled bias.
_LEAST_BOUND = 2.0**-6


class Fp8Block(nnx.Module):
    """Stands for a frozen `PreNormBlock` with no window and no norms after its sublayers."""

    def __init__(self, block: PreNormBlock, settings: Settings[Any]) -> None:
        block, config = _as_built(block, PreNormBlock), settings.config
        attention, mlp = _as_built(block.attn, GroupedAttention), _as_built(block.mlp, GatedMlp)
        if (gate := gate_of(mlp.activation)) is None:
            raise ValueError(
                f'precision="fp8" needs a hidden_act of SiLU or a GELU, not {mlp.activation!r}.'
            )
        joined = partial(joined_for_fp8, settings)
        self.settings, self.gate = settings, gate
        self.head_gammas = nnx.Cache[Any](attention.head_gammas())
        qkv, output = _scaled_attention(
            _gamma(block.attn_norm),
            joined(*attention.projections()),
            joined(attention.o_proj),
            key_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
        )
        self.qkv, self.o_proj = Fp8Linear(settings, qkv), Fp8Linear(settings, output)
        gate_and_up, down = _scaled_mlp(
            _gamma(block.mlp_norm), joined(mlp.gate_proj, mlp.up_proj), joined(mlp.down_proj)
        )
        self.gate_and_up = Fp8Linear(settings, gate_and_up)
        self.down_proj = Fp8Linear(settings, down)

    def forward(
        self,
        residual: jax.Array,
        previous: SublayerOutput | None,
        pattern: Pattern,
        mode: DropoutMode,
        selection: Selection = ALL_TOKENS,
    ) -> tuple[jax.Array, jax.Array, SublayerOutput, None]:
        """As `PreNormBlock.forward`."""
        config, implementation = self.settings.config, self.settings.implementation
        options: Any = {"eps": config.layer_norm_eps, "implementation": implementation}
        normed = fp8_pre_norm(x=residual, skip=previous and previous.projected(), **options)
        state = normed.get("sum", residual)
        qkv = fp8_dense_heads(
            x=normed["out"],
            **self.qkv.weights(-1, config.head_dim),
            **self.head_gammas.get_value(),
            rotation=pattern.rotation,
            key_heads=config.num_key_value_heads,
            **options,
        )
        query_mask, key_mask = mask_pair(fp8_flash_attention.spec.name, pattern.mask)
        context = fp8_flash_attention(
            **{part: qkv[f"{part}_out"] for part in "qkv"},
            query_mask=query_mask,
            key_mask=key_mask,
            key_tiles=pattern.key_tiles,
            is_causal=pattern.is_causal,
            scale=pattern.scale,
            implementation=implementation,
        )["out"]
        attended = self.o_proj(selection.take(jax.lax.collapse(context, 2)))
        normed = fp8_pre_norm(x=selection.take(state), skip=attended, **options)
        inner = fp8_dense_gated(
            x=normed["out"],
            **self.gate_and_up.weights(2, -1),
            activation=self.gate,
            implementation=implementation,
        )["out"]
        return state, normed["sum"], SublayerOutput(self.down_proj(inner)), None


def _as_built(module: Any, kind: type[T]) -> T:
    """Only its weights are kept, so whatever else a subclass computes would be lost."""
    if type(module) is not kind:
        raise ValueError(
            f'precision="fp8" needs layers as they were built, but a {kind.__name__} has been '
            f"replaced by a {type(module).__name__}."
        )
    return module


def _gamma(norm: Any) -> jax.Array:
    return all_gather(_as_built(norm, RMSNorm).gamma())


@jax.jit(static_argnames=("key_heads", "head_dim"))
def _scaled_attention(
    gamma: jax.Array, qkv: Weights, output: Weights, *, key_heads: int, head_dim: int
) -> tuple[Weights, Weights]:
    """The context is a mean of values, and so has their bounds."""
    qkv, bounds = _after_norm(gamma, qkv)
    of_values = LARGEST / bounds[-key_heads * head_dim :]
    scales = jnp.ones_like(bounds).at[-len(of_values) :].set(of_values)
    group = len(output[0]) // len(of_values)
    of_context = jnp.repeat(of_values.reshape(key_heads, head_dim), group, axis=0).ravel()
    return _scale_outputs(qkv, scales), _scale_inputs(output, 1 / of_context)


@jax.jit
def _scaled_mlp(gamma: jax.Array, gate_and_up: Weights, down: Weights) -> tuple[Weights, Weights]:
    """SiLU and the GELUs never enlarge a gate."""
    gate_and_up, bounds = _after_norm(gamma, gate_and_up)
    of_products = LARGEST / bounds.reshape(2, -1).prod(0)
    scales = jnp.concatenate([jnp.ones_like(of_products), of_products])
    return _scale_outputs(gate_and_up, scales), _scale_inputs(down, 1 / of_products)


def _after_norm(gamma: jax.Array, weights: Weights) -> tuple[Weights, jax.Array]:
    """The weights for the rows that `fp8_pre_norm` gives, and the most that each output can be."""
    kernel, bias = weights = _scale_inputs(weights, widen(gamma) * math.sqrt(len(gamma)) / LARGEST)
    bounds = LARGEST * jnp.linalg.norm(kernel, axis=0) + jnp.abs(widen(bias))
    return weights, jnp.maximum(bounds, _LEAST_BOUND)


def _scale_inputs(weights: Weights, scales: jax.Array) -> Weights:
    return widen(weights[0]) * scales[:, None], weights[1]


def _scale_outputs(weights: Weights, scales: jax.Array) -> Weights:
    return widen(weights[0]) * scales[None], widen(weights[1]) * scales
