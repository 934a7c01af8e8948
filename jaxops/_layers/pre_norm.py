"""The block in which a norm precedes each sublayer, with rotary attention and a gated feed-forward.

Each sublayer leaves its result to be added to the residual stream by the norm that follows.
Attributes carry the module names of transformers' ModernBERT: they are the parameter tree.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.activations import ERF_GELUS
from jaxops._layers.attention import attend
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.encoder import Request, run_layer
from jaxops._layers.feed_forward import gated
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.projections import fusable_kernel, project
from jaxops._layers.settings import Settings
from jaxops.ops._gemm.gated_gelu import dense_gated_gelu
from jaxops.ops._gemm.rotary import dense_rotary, rotate


class SublayerOutput(NamedTuple):
    """Values whose output projection is still to come, since it may join the norm's kernel."""

    values: jax.Array
    projection: Any = None

    def projected(self) -> jax.Array:
        return self.values if self.projection is None else project(self.projection, self.values)

    def add_and_norm(self, residual: jax.Array, norm: LayerNorm, **options: Any) -> Any:
        if self.projection is None:
            return norm.of_sum(self.values, residual, **options)
        return norm.of_projection(self.projection, self.values, residual, **options)


class RotaryAttention(nnx.Module):
    def __init__(
        self,
        settings: Settings[Any],
        rngs: nnx.Rngs,
        *,
        use_bias: bool,
        output_init: nnx.Initializer,
    ) -> None:
        width = settings.config.hidden_size
        self.settings = settings
        self.Wqkv = settings.linear(width, 3 * width, rngs, use_bias=use_bias)
        self.Wo = settings.linear(width, width, rngs, use_bias=use_bias, kernel_init=output_init)
        self.drop = nnx.Dropout(settings.config.attention_probs_dropout_prob, rngs=rngs)

    def __call__(
        self, hidden: jax.Array, pattern: Pattern, mode: DropoutMode
    ) -> tuple[SublayerOutput, jax.Array | None]:
        settings, rotation = self.settings, pattern.rotation
        assert rotation is not None
        heads = 3, settings.config.num_attention_heads, settings.config.head_dim
        if (kernel := fusable_kernel(self.Wqkv, hidden.dtype)) is None:
            qkv = rotate(project(self.Wqkv, hidden).reshape(*hidden.shape[:2], *heads), rotation)
        else:
            kernel = kernel.reshape(len(kernel), *heads)
            qkv = dense_rotary(hidden, kernel, rotation, implementation=settings.implementation)
        context, weights = attend(qkv, pattern, self.drop, mode, settings)
        if mode.drops(self.drop):
            return SublayerOutput(mode.apply(self.drop, project(self.Wo, context))), weights
        return SublayerOutput(context, self.Wo), weights


class GatedFeedForward(nnx.Module):
    """`Wo(activation(a) * b)`, where `Wi` gives `a` and then `b`."""

    def __init__(
        self,
        settings: Settings[Any],
        rngs: nnx.Rngs,
        *,
        use_bias: bool,
        output_init: nnx.Initializer,
        dropout_rate: float,
    ) -> None:
        width, inner = settings.config.hidden_size, settings.config.intermediate_size
        self.settings = settings
        self.Wi = settings.linear(width, 2 * inner, rngs, use_bias=use_bias)
        self.drop = nnx.Dropout(dropout_rate, rngs=rngs)
        self.Wo = settings.linear(inner, width, rngs, use_bias=use_bias, kernel_init=output_init)

    def __call__(self, hidden: jax.Array, mode: DropoutMode) -> SublayerOutput:
        activation, kernel = self.settings.config.hidden_act, fusable_kernel(self.Wi, hidden.dtype)
        if kernel is not None and activation in ERF_GELUS:
            inner = dense_gated_gelu(hidden, kernel, implementation=self.settings.implementation)
        else:
            inner = gated(activation, *jnp.split(project(self.Wi, hidden), 2, axis=-1))
        return SublayerOutput(mode.apply(self.drop, inner), self.Wo)


class PreNormBlock(nnx.Module):
    """`x += attention(norm(x))`, and then `x += feed_forward(norm(x))`.

    The first block has no norm before its attention, since the embeddings end in one.
    """

    def __init__(
        self,
        *,
        attention: RotaryAttention,
        feed_forward: GatedFeedForward,
        norm: Callable[[], LayerNorm],
        is_first: bool,
    ) -> None:
        if not is_first:
            self.attn_norm = norm()
        self.attn, self.mlp_norm, self.mlp = attention, norm(), feed_forward

    def forward(
        self,
        residual: jax.Array,
        previous: SublayerOutput | None,
        pattern: Pattern,
        mode: DropoutMode,
    ) -> tuple[jax.Array, jax.Array, SublayerOutput, jax.Array | None]:
        """The block's input, the residual and what is still to be added to it, and the weights."""
        normed = state = residual
        if previous is not None:
            normed, state = previous.add_and_norm(residual, self.attn_norm, return_sum=True)
        attended, weights = self.attn(normed, pattern, mode)
        normed, residual = attended.add_and_norm(state, self.mlp_norm, return_sum=True)
        return state, residual, self.mlp(normed, mode), weights


def run_blocks(
    blocks: nnx.List,
    final_norm: LayerNorm,
    embedded: jax.Array,
    patterns: Sequence[Pattern],
    request: Request,
    *,
    remat: bool,
) -> EncoderOutput:
    def run(
        pattern: Pattern, block: PreNormBlock, mode: DropoutMode, residual: jax.Array, previous: Any
    ) -> Any:
        state, residual, output, weights = block.forward(residual, previous, pattern, mode)
        # A result that is kept need not be projected again in the backward pass.
        return state, residual, SublayerOutput(output.projected()) if remat else output, weights

    residual, output, states, attentions = embedded, None, [], []
    for block, pattern in zip(blocks, patterns, strict=True):
        state, residual, output, weights = run_layer(
            partial(run, pattern), block, request.mode, residual, output, remat=remat
        )
        states.append(state)
        attentions.append(weights)
    assert output is not None
    return request.output([*states, output.add_and_norm(residual, final_norm)], attentions)
