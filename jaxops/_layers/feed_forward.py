"""The first halves of feed-forward networks, and the end of each post-norm sublayer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.activations import ERF_GELUS, activate, gate_of
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.norm import LayerNorm
from jaxops._layers.projections import (
    add_bias,
    all_gather,
    fusable_kernel,
    fusable_weights,
    is_fusable_in,
    project,
    project_before_bias,
    project_in_turn,
)
from jaxops._layers.settings import Settings
from jaxops.ops._gemm.after_attention import Output
from jaxops.ops._gemm.dense_gelu import dense_gelu
from jaxops.ops._gemm.feed_forward import feed_forward
from jaxops.ops._gemm.gated import dense_gated
from jaxops.ops._gemm.operands import Scaled
from jaxops.ops._numerics import widen
from jaxops.ops.bias_gelu import bias_gelu


class Intermediate(nnx.Module):
    """`activation(dense(x))`, from the hidden size to `width`. By default with `hidden_act`."""

    def __init__(
        self, width: int, settings: Settings[Any], rngs: nnx.Rngs, activation: str | None = None
    ) -> None:
        self.settings = settings
        self.activation = activation or settings.config.hidden_act
        self.dense = settings.linear(settings.config.hidden_size, width, rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        settings = self.settings
        if self.activation not in ERF_GELUS:
            return activate(self.activation, project(self.dense, hidden))
        if weights := self.gelu_weights(hidden.dtype):
            return dense_gelu(hidden, *weights, implementation=settings.implementation)
        projected, bias = project_before_bias(self.dense, hidden)
        bias = None if bias is None else settings.readable(bias)
        return bias_gelu(projected, bias, implementation=settings.implementation)

    def gelu_weights(self, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array] | None:
        """The kernel and bias, if this is `gelu(x @ kernel + bias)` in `dtype`."""
        weights = self.activation in ERF_GELUS and fusable_weights(self.dense, dtype)
        return (weights[0], self.settings.readable(weights[1])) if weights else None


class GatedProjections(nnx.Module):
    """`hidden_act(gate_proj(x)) * up_proj(x)`: SwiGLU with SiLU, and GEGLU with either GELU."""

    def __init__(
        self, width: int, settings: Settings[Any], rngs: nnx.Rngs, *, use_bias: bool = False
    ) -> None:
        self.settings, self.activation = settings, settings.config.hidden_act
        self.gate_proj, self.up_proj = (
            settings.linear(settings.config.hidden_size, width, rngs, use_bias=use_bias)
            for _ in range(2)
        )

    def activated(self, hidden: jax.Array | Scaled) -> jax.Array:
        projections, gate = (self.gate_proj, self.up_proj), gate_of(self.activation)
        if gate is None or not self.takes_scales(hidden.dtype):
            x = Scaled.of(hidden).multiplied()
            return gated(self.activation, *project_in_turn(*((each, x) for each in projections)))
        kernels: Any = (fusable_kernel(each, hidden.dtype) for each in projections)
        implementation = self.settings.implementation
        return dense_gated(hidden, *kernels, activation=gate, implementation=implementation)

    def takes_scales(self, dtype: jnp.dtype) -> bool:
        """Whether a `Scaled` input costs it no pass of its own."""
        return gate_of(self.activation) is not None and all(
            is_fusable_in(projection, dtype) and projection.bias is None
            for projection in (self.gate_proj, self.up_proj)
        )


class GatedIntermediate(GatedProjections):
    def __call__(self, hidden: jax.Array) -> jax.Array:
        return self.activated(hidden)


def gated(activation: str, gates: jax.Array, values: jax.Array) -> jax.Array:
    """In at least float32, and rounded once."""
    return (activate(activation, widen(gates)) * widen(values)).astype(values.dtype)


class OutputProjection(nnx.Module):
    """The end of a sublayer: `LayerNorm(dropout(dense(x)) + skip)`."""

    def __init__(
        self, width: int, norm: LayerNorm, rngs: nnx.Rngs, *, drops: bool, use_bias: bool = True
    ) -> None:
        settings, config = norm.settings, norm.settings.config
        self.dense = settings.linear(width, config.hidden_size, rngs, use_bias=use_bias)
        self.dropout = nnx.Dropout(config.hidden_dropout_prob * drops, rngs=rngs)
        self.LayerNorm = norm

    def __call__(self, x: jax.Array, skip: jax.Array, mode: DropoutMode) -> jax.Array:
        if not mode.drops(self.dropout):
            return self.LayerNorm.of_projection(self.dense, x, skip)
        return self.with_dropout(*project_before_bias(self.dense, x), skip, mode)

    def fusable_weights(self, dtype: jnp.dtype, mode: DropoutMode) -> Output | None:
        """All its weights, if it is just a projection in `dtype` with a bias, and a LayerNorm."""
        dense = fusable_weights(self.dense, dtype)
        if not dense or mode.drops(self.dropout) or type(self.LayerNorm) is not LayerNorm:
            return None
        norm = self.LayerNorm
        return Output(dense[0], norm.settings.readable(dense[1]), *norm.weights())

    def with_dropout(
        self, projected: jax.Array, bias: jax.Array | None, skip: jax.Array, mode: DropoutMode
    ) -> jax.Array:
        if bias is not None:
            projected = add_bias(projected, all_gather(bias))
        return self.LayerNorm.of_sum(mode.apply(self.dropout, projected), skip)


def feed_forward_sublayer(
    first: Intermediate, second: OutputProjection, hidden: jax.Array, mode: DropoutMode
) -> jax.Array:
    """Both projections as one op, unless a user has replaced any of their parts."""
    if (
        (type(first), type(second)) == (Intermediate, OutputProjection)
        and (up := first.gelu_weights(hidden.dtype))
        and (down := fusable_weights(second.dense, hidden.dtype))
    ):
        if not mode.drops(second.dropout):
            return second.LayerNorm.of_projection(second.dense, hidden, hidden, up=up)
        projected = feed_forward(hidden, *up, down[0], implementation=first.settings.implementation)
        return second.with_dropout(projected, down[1], hidden, mode)
    return second(first(hidden), hidden, mode)
