"""The encoder. Attributes carry transformers' module names: they are the parameter tree.

Each sublayer leaves its result to be added to the residual stream by the norm that follows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.activations import ERF_GELUS, activate
from jaxops._layers.attention import Pattern, attend
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.embeddings import Parts, embed
from jaxops._layers.encoder import EncoderModel, Request, make_layers, run_layer
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.projections import fusable_kernel, project
from jaxops._layers.settings import Settings
from jaxops.models._modernbert.config import ModernBertConfig
from jaxops.models._modernbert.names import ModernBertCheckpoint
from jaxops.ops._gemm.gated_gelu import dense_gated_gelu
from jaxops.ops._gemm.rotary import dense_rotary, rotate, rotation_of
from jaxops.ops._numerics import widen


class Reach(NamedTuple):
    """What the global layers have in common, or the local ones."""

    pattern: Pattern
    rotation: jax.Array


class Update(NamedTuple):
    """A sublayer's result. Its last projection waits for the norm, whose kernel it may join."""

    values: jax.Array
    projection: Any = None

    def projected(self) -> jax.Array:
        return self.values if self.projection is None else project(self.projection, self.values)

    def normed(self, norm: LayerNorm, stream: jax.Array, **options: Any) -> Any:
        if self.projection is None:
            return norm.of_sum(self.values, stream, **options)
        return norm.of_projection(self.projection, self.values, stream, **options)


class ModernBertModel(EncoderModel[ModernBertConfig]):
    _checkpoint_class = ModernBertCheckpoint

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        settings = self.settings
        self.remat = remat
        self.embeddings = Embeddings(settings, rngs)
        are_first = [index == 0 for index in range(self.config.num_hidden_layers)]
        self.layers = make_layers(
            lambda first, rngs: Layer(settings, rngs, is_first=first), are_first, rngs
        )
        self.final_norm = norm(settings)

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        reaches = {is_global: self._reach(batch, request, is_global) for is_global in (True, False)}
        stream, update = self.embeddings(batch, request.mode), None
        states, attentions = [], []
        for index, layer in enumerate(self.layers):

            def run(layer: Layer, mode: DropoutMode, *arrays: Any, index: int = index) -> Any:
                reach = reaches[self.config.is_global(index)]
                state, stream, update, weights = layer(*arrays, reach=reach, mode=mode)
                # A result that is kept need not be projected again in the backward pass.
                return state, stream, Update(update.projected()) if self.remat else update, weights

            state, stream, update, weights = run_layer(
                run, layer, request.mode, stream, update, remat=self.remat
            )
            states.append(state)
            attentions.append(weights)
        assert update is not None
        return request.output([*states, update.normed(self.final_norm, stream)], attentions)

    def _reach(self, batch: Batch, request: Request, is_global: bool) -> Reach:
        config, shape = self.config, batch.ids.shape[:2]
        # Only differences of positions count, but float32 angles are exact for small ones alone.
        positions = batch.columns_in_text if batch.position_ids is None else batch.position_ids
        base = config.global_rope_theta if is_global else config.local_rope_theta
        rotation = rotation_of(positions, base, config.head_dim)
        window = None if is_global else config.local_attention // 2
        return Reach(
            Pattern(batch.segments, request.output_attentions, window),
            jnp.broadcast_to(rotation, (*shape, config.head_dim)),
        )

    def _freeze(self) -> None:
        pass


class Embeddings(nnx.Module):
    def __init__(self, settings: Settings[ModernBertConfig], rngs: nnx.Rngs) -> None:
        self.tok_embeddings = settings.words(rngs)
        self.norm = norm(settings)
        self.drop = nnx.Dropout(settings.config.hidden_dropout_prob, rngs=rngs)

    def __call__(self, batch: Batch, mode: DropoutMode) -> jax.Array:
        return mode.apply(self.drop, embed(Parts(self.tok_embeddings, self.norm), batch))


class Layer(nnx.Module):
    def __init__(
        self, settings: Settings[ModernBertConfig], rngs: nnx.Rngs, *, is_first: bool
    ) -> None:
        if not is_first:
            self.attn_norm = norm(settings)
        self.attn = Attention(settings, rngs)
        self.mlp_norm = norm(settings)
        self.mlp = FeedForward(settings, rngs)

    def __call__(
        self, stream: jax.Array, update: Update | None, *, reach: Reach, mode: DropoutMode
    ) -> tuple[jax.Array, jax.Array, Update, jax.Array | None]:
        """The layer's input, the stream and its next update, and attention's weights."""
        normal = state = stream
        if update is not None:
            normal, state = update.normed(self.attn_norm, stream, return_sum=True)
        update, weights = self.attn(normal, reach, mode)
        normal, stream = update.normed(self.mlp_norm, state, return_sum=True)
        return state, stream, self.mlp(normal, mode), weights


class Attention(nnx.Module):
    def __init__(self, settings: Settings[ModernBertConfig], rngs: nnx.Rngs) -> None:
        config, width = settings.config, settings.config.hidden_size
        self.settings = settings
        self.Wqkv = settings.linear(width, 3 * width, rngs, use_bias=config.attention_bias)
        self.Wo = output_projection(width, settings, rngs, use_bias=config.attention_bias)
        self.drop = nnx.Dropout(config.attention_probs_dropout_prob, rngs=rngs)

    def __call__(
        self, hidden: jax.Array, reach: Reach, mode: DropoutMode
    ) -> tuple[Update, jax.Array | None]:
        settings = self.settings
        heads = 3, settings.config.num_attention_heads, settings.config.head_dim
        if (kernel := fusable_kernel(self.Wqkv, hidden.dtype)) is None:
            qkv = rotate(
                project(self.Wqkv, hidden).reshape(*hidden.shape[:2], *heads), reach.rotation
            )
        else:
            kernel = kernel.reshape(len(kernel), *heads)
            qkv = dense_rotary(
                hidden, kernel, reach.rotation, implementation=settings.implementation
            )
        context, weights = attend(qkv, reach.pattern, self.drop, mode, settings)
        if mode.drops(self.drop):
            return Update(mode.apply(self.drop, project(self.Wo, context))), weights
        return Update(context, self.Wo), weights


class FeedForward(nnx.Module):
    def __init__(self, settings: Settings[ModernBertConfig], rngs: nnx.Rngs) -> None:
        config, width = settings.config, settings.config.intermediate_size
        self.settings = settings
        self.Wi = settings.linear(config.hidden_size, 2 * width, rngs, use_bias=config.mlp_bias)
        self.drop = nnx.Dropout(config.mlp_dropout, rngs=rngs)
        self.Wo = output_projection(width, settings, rngs, use_bias=config.mlp_bias)

    def __call__(self, hidden: jax.Array, mode: DropoutMode) -> Update:
        activation, kernel = self.settings.config.hidden_act, fusable_kernel(self.Wi, hidden.dtype)
        if kernel is not None and activation in ERF_GELUS:
            gated = dense_gated_gelu(hidden, kernel, implementation=self.settings.implementation)
        else:
            values, gates = jnp.split(widen(project(self.Wi, hidden)), 2, axis=-1)
            gated = (activate(activation, values) * gates).astype(hidden.dtype)
        return Update(mode.apply(self.drop, gated), self.Wo)


def norm(settings: Settings[ModernBertConfig]) -> LayerNorm:
    return LayerNorm(settings.config.hidden_size, settings, use_bias=settings.config.norm_bias)


def output_projection(
    inputs: int, settings: Settings[ModernBertConfig], rngs: nnx.Rngs, *, use_bias: bool
) -> nnx.Linear:
    """A projection to the hidden size, which starts smaller the more of them add to the stream."""
    width, start = settings.config.hidden_size, output_initializer(settings.config)
    return settings.linear(inputs, width, rngs, use_bias=use_bias, kernel_init=start)


def output_initializer(config: ModernBertConfig) -> nnx.Initializer:
    return config._initializer(config.initializer_range / (2 * config.num_hidden_layers) ** 0.5)
