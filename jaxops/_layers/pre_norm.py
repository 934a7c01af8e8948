"""The block in which a norm precedes each sublayer, with rotary attention and a gated feed-forward.

Each sublayer leaves its result to be added to the residual stream by the norm that follows.
Attributes are the parameter tree. ModernBERT's sublayers have their projections joined, as its
checkpoints do, and Llama's have them apart.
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
from jaxops._layers.norm import Norm, RMSNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.projections import fusable_kernel, project, project_in_turn
from jaxops._layers.settings import Settings
from jaxops.ops._gemm.gated_gelu import dense_gated_gelu
from jaxops.ops._gemm.rotary import dense_rotary, rotate
from jaxops.ops._numerics import turn_halves


class SublayerOutput(NamedTuple):
    """Values whose output projection is still to come, since it may join the norm's kernel."""

    values: jax.Array
    projection: Any = None

    def projected(self) -> jax.Array:
        return self.values if self.projection is None else project(self.projection, self.values)

    def normed_by(self, norm: Norm | None) -> "SublayerOutput":
        return self if norm is None else SublayerOutput(norm(self.projected()))

    def add_and_norm(self, residual: jax.Array, norm: Norm, **options: Any) -> Any:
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


class GroupedAttention(nnx.Module):
    """Llama's. Heads of queries may share a head of keys, and each head may have a norm."""

    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None

    def __init__(
        self,
        settings: Settings[Any],
        rngs: nnx.Rngs,
        *,
        has_qkv_biases: bool,
        has_output_bias: bool,
        head_norm: type[RMSNorm] | None = None,
    ) -> None:
        config = settings.config
        width, head_dim = config.hidden_size, config.head_dim
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        self.settings = settings
        self.q_proj, self.k_proj, self.v_proj = (
            settings.linear(width, count * head_dim, rngs, use_bias=has_qkv_biases)
            for count in (heads, groups, groups)
        )
        self.o_proj = settings.linear(heads * head_dim, width, rngs, use_bias=has_output_bias)
        if head_norm is not None:
            self.q_norm, self.k_norm = head_norm(head_dim, settings), head_norm(head_dim, settings)
        self.dropout = nnx.Dropout(config.attention_probs_dropout_prob, rngs=rngs)

    def __call__(
        self, hidden: jax.Array, pattern: Pattern, mode: DropoutMode
    ) -> tuple[SublayerOutput, jax.Array | None]:
        assert pattern.rotation is not None
        head_dim = self.settings.config.head_dim
        q, k, v = (
            x.reshape(*x.shape[:2], x.shape[2] // head_dim, head_dim)
            for x in project_in_turn(
                *((p, hidden) for p in (self.q_proj, self.k_proj, self.v_proj))
            )
        )
        q, k = _turned(q, self.q_norm, pattern.rotation), _turned(k, self.k_norm, pattern.rotation)
        context, weights = attend((q, k, v), pattern, self.dropout, mode, self.settings)
        return SublayerOutput(context, self.o_proj), weights


def _turned(heads: jax.Array, norm: RMSNorm | None, rotation: jax.Array) -> jax.Array:
    """The norm and the rotation of `[R, S, H, D]`, in one pass and rounded once."""
    normed = heads if norm is None else norm.unrounded(heads)
    cosines, sines = rotation[..., None, 0::2], rotation[..., None, 1::2]
    return turn_halves(normed, cosines, sines).astype(heads.dtype)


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


class GatedMlp(nnx.Module):
    """Llama's: `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, settings: Settings[Any], rngs: nnx.Rngs, *, use_bias: bool) -> None:
        width, inner = settings.config.hidden_size, settings.config.intermediate_size
        self.activation = settings.config.hidden_act
        self.gate_proj = settings.linear(width, inner, rngs, use_bias=use_bias)
        self.up_proj = settings.linear(width, inner, rngs, use_bias=use_bias)
        self.down_proj = settings.linear(inner, width, rngs, use_bias=use_bias)

    def __call__(self, hidden: jax.Array, mode: DropoutMode) -> SublayerOutput:
        gates, values = project_in_turn((self.gate_proj, hidden), (self.up_proj, hidden))
        return SublayerOutput(gated(self.activation, gates, values), self.down_proj)


class PreNormBlock(nnx.Module):
    """`x += attention(norm(x))`, and then `x += feed_forward(norm(x))`.

    With `norms_outputs`, each sublayer's result has a norm too before it is added. A block whose
    `input_is_normed`, as by embeddings that end in a norm, has none before its attention.
    """

    attn_norm: Norm | None = None
    attn_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None

    def __init__(
        self,
        *,
        attention: RotaryAttention | GroupedAttention,
        feed_forward: GatedFeedForward | GatedMlp,
        norm: Callable[[], Norm],
        input_is_normed: bool = False,
        norms_outputs: bool = False,
    ) -> None:
        if not input_is_normed:
            self.attn_norm = norm()
        self.attn, self.mlp_norm, self.mlp = attention, norm(), feed_forward
        if norms_outputs:
            self.attn_output_norm, self.mlp_output_norm = norm(), norm()

    def forward(
        self,
        residual: jax.Array,
        previous: SublayerOutput | None,
        pattern: Pattern,
        mode: DropoutMode,
    ) -> tuple[jax.Array, jax.Array, SublayerOutput, jax.Array | None]:
        """The block's input, the residual and what is still to be added to it, and the weights."""
        if self.attn_norm is None:
            normed = state = residual
        elif previous is None:
            normed, state = self.attn_norm(residual), residual
        else:
            normed, state = previous.add_and_norm(residual, self.attn_norm, return_sum=True)
        attended, weights = self.attn(normed, pattern, mode)
        attended = attended.normed_by(self.attn_output_norm)
        normed, residual = attended.add_and_norm(state, self.mlp_norm, return_sum=True)
        return state, residual, self.mlp(normed, mode).normed_by(self.mlp_output_norm), weights


def run_blocks(
    blocks: nnx.List,
    final_norm: Norm,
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
