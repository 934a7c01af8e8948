"""BERT's block, in which a norm follows each sublayer's residual sum."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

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
from jaxops._layers.projections import is_stock
from jaxops._layers.selection import ALL_TOKENS, Selection
from jaxops._layers.self_attention import SelfAttention
from jaxops._layers.settings import Settings
from jaxops.ops._gemm import after_attention
from jaxops.ops._gemm.after_attention import Dense, dense_after_attention


class State(NamedTuple):
    """What passes between blocks. One may have made the next one's q, k and v already."""

    hidden: jax.Array
    qkv: jax.Array | None = None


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
        state: State,
        pattern: Pattern,
        mode: DropoutMode,
        following: Dense | None = None,
        selection: Selection = ALL_TOKENS,
    ) -> tuple[State, jax.Array | None]:
        # `following` is the next block's `_qkv_weights`. A docstring would put this in the API.
        if state.qkv is None:
            context, weights = self.attention.self(state.hidden, pattern, mode)
        else:
            context, weights = self.attention.self.of_projected(state.qkv, pattern, mode)
        context, skip = selection.take(context), selection.take(state.hidden)
        if (result := self._fused_after_attention(context, skip, mode, following)) is None:
            hidden = self.attention.output(context, skip, mode)
            result = State(feed_forward_sublayer(self.intermediate, self.output, hidden, mode))
        return result._replace(hidden=selection.put_back(result.hidden)), weights

    def _fused_after_attention(
        self, context: jax.Array, skip: jax.Array, mode: DropoutMode, following: Dense | None
    ) -> State | None:
        """The rest as one op, if it suits the kernel and a user has replaced none of its parts."""
        parts, dtype = (self.attention.output, self.intermediate, self.output), context.dtype
        if tuple(map(type, parts)) != (OutputProjection, Intermediate, OutputProjection):
            return None
        settings = self.intermediate.settings
        if not (
            after_attention.suits(
                context, settings.config.intermediate_size, settings.implementation
            )
            and skip.dtype == dtype
            and all(map(is_stock, parts))
            and (first := self.attention.output.fusable_weights(dtype, mode))
            and (up := self.intermediate.gelu_weights(dtype))
            and (down := self.output.fusable_weights(dtype, mode))
        ):
            return None
        options = {"eps": settings.config.layer_norm_eps, "implementation": settings.implementation}
        return State(*dense_after_attention(context, skip, first, up, down, following, **options))


class AttentionSublayer(nnx.Module):
    """A level of the parameter tree."""

    def __init__(self, attention: SelfAttention, output: OutputProjection) -> None:
        self.self, self.output = attention, output


def _qkv_weights(block: Any, dtype: jnp.dtype) -> Dense | None:
    """The one projection that starts a block, if the block before may apply it."""
    is_plain = type(block) is PostNormBlock and type(block.attention.self) is SelfAttention
    return block.attention.self.joined_weights(dtype) if is_plain and is_stock(block) else None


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
        selection: Selection, block: PostNormBlock, mode: DropoutMode, state: State, following: Any
    ) -> Any:
        return block.forward(state, pattern, mode, following, selection)

    state, states, attentions = State(embedded), [embedded], []
    for index, block in enumerate(blocks):
        is_last = index + 1 == len(blocks)
        following = None if is_last else _qkv_weights(blocks[index + 1], embedded.dtype)
        step = partial(run, request.selection_in(index, blocks))
        state, weights = run_layer(step, block, request.mode, state, following, remat=remat)
        if after_first and index == 0:
            state = State(after_first(state.hidden))
        states.append(state.hidden)
        attentions.append(weights)
    return request.output(states, attentions)
