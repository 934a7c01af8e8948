"""The encoder. Attributes carry transformers' module names: they are the parameter tree.

Each sublayer leaves its result to be added to the residual stream by the norm that follows.
"""

import dataclasses
from functools import partial

import jax
from flax import nnx

from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.embeddings import Parts, embed
from jaxops._layers.encoder import EncoderModel, Request, make_layers
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.pre_norm import (
    GatedFeedForward,
    PreNormBlock,
    RotaryAttention,
    rotation,
    run_blocks,
)
from jaxops._layers.settings import Settings
from jaxops.models._modernbert.config import ModernBertConfig
from jaxops.models._modernbert.names import ModernBertCheckpoint


class ModernBertModel(EncoderModel[ModernBertConfig]):
    _checkpoint_class = ModernBertCheckpoint

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        settings = self.settings
        self.remat = remat
        self.embeddings = Embeddings(settings, rngs)
        are_first = [index == 0 for index in range(self.config.num_hidden_layers)]
        self.layers = make_layers(self._block, are_first, rngs)
        self.final_norm = norm(settings)

    def _block(self, is_first: bool, rngs: nnx.Rngs) -> PreNormBlock:
        settings, config, start = self.settings, self.config, output_initializer(self.config)
        return PreNormBlock(
            attention=RotaryAttention(
                settings, rngs, use_bias=config.attention_bias, output_init=start
            ),
            feed_forward=GatedFeedForward(
                settings,
                rngs,
                use_bias=config.mlp_bias,
                output_init=start,
                dropout_rate=config.mlp_dropout,
            ),
            norm=partial(norm, settings),
            is_first=is_first,
        )

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        config, shared = self.config, Pattern.of(batch, request.output_attentions)

        def pattern(base: float, window: int | None) -> Pattern:
            turns = rotation(batch, base, config.head_dim)
            return dataclasses.replace(shared, rotation=turns, window=window)

        by_kind = {
            True: pattern(config.global_rope_theta, None),
            False: pattern(config.local_rope_theta, config.local_attention // 2),
        }
        patterns = [by_kind[config.is_global(index)] for index in range(len(self.layers))]
        embedded = self.embeddings(batch, request.mode)
        return run_blocks(
            self.layers, self.final_norm, embedded, patterns, request, remat=self.remat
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


def norm(settings: Settings[ModernBertConfig]) -> LayerNorm:
    return LayerNorm(settings.config.hidden_size, settings, use_bias=settings.config.norm_bias)


def output_initializer(config: ModernBertConfig) -> nnx.Initializer:
    """An output projection starts smaller, the more of them add to the residual stream."""
    return config._initializer(config.initializer_range / (2 * config.num_hidden_layers) ** 0.5)
