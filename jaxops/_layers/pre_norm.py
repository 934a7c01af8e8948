"""The block in which a norm precedes each sublayer, with rotary attention and a gated feed-forward.

Each sublayer leaves its result to be added to the residual stream by the norm that follows.
Attributes are the parameter tree. ModernBERT's sublayers have their projections joined, as its
checkpoints do, and Llama's have them apart.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.activations import gate_of
from jaxops._layers.attention import attend
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.encoder import Request, run_layer
from jaxops._layers.feed_forward import GatedProjections, gated
from jaxops._layers.norm import Norm, OffsetRMSNorm, RMSNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.projections import (
    all_gather,
    fusable_kernel,
    is_fusable_in,
    project,
    project_in_turn,
)
from jaxops._layers.selection import ALL_TOKENS, Selection
from jaxops._layers.settings import Settings
from jaxops.ops._gemm.gated import dense_gated
from jaxops.ops._gemm.heads import HEAD_DIMS, dense_heads, into_heads
from jaxops.ops._gemm.operands import Scaled
from jaxops.ops._gemm.rotary import dense_rotary, rotate


class SublayerOutput(NamedTuple):
    """Values whose output projection, and any norm after that, may yet join the next norm."""

    values: jax.Array
    projection: Any = None
    norm: Norm | None = None

    def projected(self) -> jax.Array:
        x = self.values if self.projection is None else project(self.projection, self.values)
        return x if self.norm is None else self.norm(x)

    def add_and_norm(
        self, residual: jax.Array, norm: Norm, *, defers: bool = False, return_sum: bool = True
    ) -> Any:
        """The sum's norm, and the sum. With `defers` the first may be `Scaled`."""
        dtype = self.values.dtype
        if _is_rms(norm) and (kernel := fusable_kernel(self.projection, dtype)) is not None:
            if _is_rms(self.norm):
                both = norm.of_normed(self.values, kernel, self.norm, residual)
                return both if return_sum else both[0]
            if defers and self.norm is None:
                return norm.deferred(self.values, kernel, residual)
        if self.projection is None or self.norm is not None:
            return norm.of_sum(self.projected(), residual, return_sum=return_sum)
        return norm.of_projection(self.projection, self.values, residual, return_sum=return_sum)


def _is_rms(norm: Norm | None) -> TypeGuard[RMSNorm]:
    """A user's subclass may compute something else."""
    return type(norm) in (RMSNorm, OffsetRMSNorm)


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
        self, hidden: jax.Array | Scaled, pattern: Pattern, mode: DropoutMode
    ) -> tuple[SublayerOutput, jax.Array | None]:
        settings, rotation, dtype = self.settings, pattern.rotation, hidden.dtype
        assert rotation is not None
        eps, gammas = float(settings.config.layer_norm_eps), self.head_gammas()
        if self._are_fusable(dtype):
            arrays = self._head_weights(dtype) | gammas
            qkv = dense_heads(
                hidden, rotation, arrays, eps=eps, implementation=settings.implementation
            )
        else:
            x = Scaled.of(hidden).multiplied()
            projected = project_in_turn(*((projection, x) for projection in self.projections()))
            qkv = into_heads(projected, rotation, gammas, eps)
        context, weights = attend(qkv, pattern, self.dropout, mode, settings)
        return SublayerOutput(context, self.o_proj), weights

    def projections(self) -> tuple[Any, Any, Any]:
        return self.q_proj, self.k_proj, self.v_proj

    def head_gammas(self) -> dict[str, jax.Array]:
        norms = {"q_gamma": self.q_norm, "k_gamma": self.k_norm}
        return {name: norm.gamma() for name, norm in norms.items() if norm is not None}

    def takes_scales(self, dtype: jnp.dtype) -> bool:
        """Whether a `Scaled` input costs it no pass of its own."""
        return self.settings.config.head_dim in HEAD_DIMS and self._are_fusable(dtype)

    def _are_fusable(self, dtype: jnp.dtype) -> bool:
        return all(is_fusable_in(projection, dtype) for projection in self.projections())

    def _head_weights(self, dtype: jnp.dtype) -> dict[str, jax.Array]:
        head_dim, weights = self.settings.config.head_dim, {}
        for part, projection in zip("qkv", self.projections(), strict=True):
            kernel = all_gather(projection.kernel[...]).astype(dtype)
            weights[f"{part}_kernel"] = kernel.reshape(len(kernel), -1, head_dim)
            if projection.bias is not None:
                weights[f"{part}_bias"] = all_gather(projection.bias[...]).reshape(-1, head_dim)
        return weights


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
        if kernel is not None and (gate := gate_of(activation)) is not None:
            implementation = self.settings.implementation
            inner = dense_gated(hidden, kernel, activation=gate, implementation=implementation)
        else:
            inner = gated(activation, *jnp.split(project(self.Wi, hidden), 2, axis=-1))
        return SublayerOutput(mode.apply(self.drop, inner), self.Wo)


class GatedMlp(GatedProjections):
    """Llama's: `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, settings: Settings[Any], rngs: nnx.Rngs, *, use_bias: bool) -> None:
        width, inner = settings.config.hidden_size, settings.config.intermediate_size
        super().__init__(inner, settings, rngs, use_bias=use_bias)
        self.down_proj = settings.linear(inner, width, rngs, use_bias=use_bias)

    def __call__(self, hidden: jax.Array | Scaled, mode: DropoutMode) -> SublayerOutput:
        return SublayerOutput(self.activated(hidden), self.down_proj)


class PreNormBlock(nnx.Module):
    """`x += attention(norm(x))`, and then `x += feed_forward(norm(x))`.

    With `norms_outputs`, each sublayer's result has a norm too before it is added. A block whose
    `input_is_normed`, as by embeddings that end in a norm, has none before its attention.
    """

    attn_norm: Norm | None = None
    attn_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    is_frozen = False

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
        selection: Selection = ALL_TOKENS,
    ) -> tuple[jax.Array, jax.Array, SublayerOutput, jax.Array | None]:
        """The block's input, the residual and what is still to be added to it, and the weights.

        The middle two have only the selected tokens.
        """
        if self.attn_norm is None:
            normed = state = residual
        elif previous is None:
            normed, state = self.attn_norm(residual), residual
        else:
            defers = self._defers_to(self.attn, residual.dtype)
            normed, state = previous.add_and_norm(residual, self.attn_norm, defers=defers)
        attended, weights = self.attn(normed, pattern, mode)
        attended = attended._replace(
            values=selection.take(attended.values), norm=self.attn_output_norm
        )
        normed, residual = attended.add_and_norm(
            selection.take(state), self.mlp_norm, defers=self._defers_to(self.mlp, state.dtype)
        )
        return state, residual, self.mlp(normed, mode)._replace(norm=self.mlp_output_norm), weights

    def freeze(self) -> None:
        self.is_frozen = True
        for _, module in nnx.iter_modules(self):
            if isinstance(module, OffsetRMSNorm):
                module.freeze()

    def _defers_to(self, sublayer: Any, dtype: jnp.dtype) -> bool:
        """Whether the sublayer's first GEMM completes its norm. Training would gain nothing."""
        is_ours = type(sublayer) in (GroupedAttention, GatedMlp)
        return self.is_frozen and is_ours and sublayer.takes_scales(dtype)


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
        pattern: Pattern,
        selection: Selection,
        block: PreNormBlock,
        mode: DropoutMode,
        residual: jax.Array,
        previous: Any,
    ) -> Any:
        state, residual, output, weights = block.forward(
            residual, previous, pattern, mode, selection
        )
        # A result that is kept need not be projected again in the backward pass.
        return state, residual, SublayerOutput(output.projected()) if remat else output, weights

    residual, output, states, attentions = embedded, None, [], []
    for index, (block, pattern) in enumerate(zip(blocks, patterns, strict=True)):
        selection = request.selection_in(index, blocks)
        state, residual, output, weights = run_layer(
            partial(run, pattern, selection), block, request.mode, residual, output, remat=remat
        )
        states.append(state)
        attentions.append(weights)
    assert output is not None
    last = output.add_and_norm(residual, final_norm, return_sum=False)
    return request.output([*states, selection.put_back(last)], attentions)
