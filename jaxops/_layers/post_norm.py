"""BERT's block, in which a norm follows each sublayer's residual sum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx

from jaxops._layers.attention import WithWeights
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.encoder import Request, run_layer
from jaxops._layers.feed_forward import (
    GatedIntermediate,
    Intermediate,
    OutputProjection,
    feed_forward_sublayer,
)
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.selection import ALL_TOKENS, Selection
from jaxops._layers.self_attention import SelfAttention
from jaxops._layers.settings import Settings


class PostNormBlock(nnx.Module):
    """`x = norm(x + attention(x))`, and then `norm(x + feed_forward(x))`.

    Attributes carry the module names of transformers' BERT: they are the parameter tree. The
    classes that it is given end before their output projections, which join the norms' kernels.
    Those have biases if the attention's own projections do.
    """

    def __init__(
        self,
        settings: Settings[Any],
        rngs: nnx.Rngs,
        *,
        attention: type[SelfAttention],
        feed_forward: type[Intermediate | GatedIntermediate],
        norm: type[LayerNorm],
        drops_after_attention: bool = True,
    ) -> None:
        config = settings.config

        def output(width: int, drops: bool) -> OutputProjection:
            after = norm(config.hidden_size, settings)
            return OutputProjection(width, after, rngs, drops=drops, use_bias=attention.has_biases)

        self.attention = AttentionSublayer(
            attention(settings, rngs),
            output(config.num_attention_heads * config.head_dim, drops_after_attention),
        )
        self.intermediate: Any = feed_forward(config.intermediate_size, settings, rngs)
        self.output = output(config.intermediate_size, drops=True)

    def forward(
        self,
        hidden: jax.Array,
        pattern: Pattern,
        mode: DropoutMode,
        selection: Selection = ALL_TOKENS,
    ) -> WithWeights:
        context, weights = self.attention.self(hidden, pattern, mode)
        hidden = self.attention.output(selection.take(context), selection.take(hidden), mode)
        hidden = feed_forward_sublayer(self.intermediate, self.output, hidden, mode)
        return selection.put_back(hidden), weights


class AttentionSublayer(nnx.Module):
    """A level of the parameter tree."""

    def __init__(self, attention: SelfAttention, output: OutputProjection) -> None:
        self.self, self.output = attention, output


def run_blocks(
    blocks: nnx.List,
    embedded: jax.Array,
    pattern: Pattern,
    request: Request,
    *,
    remat: bool,
    after_first: Callable[[jax.Array], jax.Array] | None = None,
) -> EncoderOutput:
    def run(
        selection: Selection, block: PostNormBlock, mode: DropoutMode, hidden: jax.Array
    ) -> WithWeights:
        return block.forward(hidden, pattern, mode, selection)

    states, attentions = [embedded], []
    for index, block in enumerate(blocks):
        step = partial(run, request.selection_in(index, len(blocks)))
        hidden, weights = run_layer(step, block, request.mode, states[-1], remat=remat)
        states.append(after_first(hidden) if after_first and index == 0 else hidden)
        attentions.append(weights)
    return request.output(states, attentions)
