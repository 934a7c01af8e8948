"""The encoder. Attributes carry the module names of transformers' BERT, as the parameter tree."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxops._checkpoint.tensors import Checkpoint
from jaxops._layers import pooling
from jaxops._layers.activations import activate
from jaxops._layers.batch import Batch
from jaxops._layers.embeddings import Embeddings
from jaxops._layers.encoder import EncoderModel, Request, make_layers
from jaxops._layers.feed_forward import Intermediate
from jaxops._layers.fp8 import Fp8Encoder, Fp8Layer
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.post_norm import PostNormBlock, run_blocks
from jaxops._layers.projections import all_gather, project
from jaxops._layers.self_attention import SelfAttention
from jaxops._layers.settings import Settings
from jaxops.models._bert.config import BertConfig
from jaxops.models._bert.names import BertCheckpoint
from jaxops.ops._numerics import widen


class BertModel(EncoderModel[BertConfig]):
    _checkpoint_class = BertCheckpoint
    embeddings_project: nnx.Linear | None = None

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        settings, config = self.settings, self.config
        self.embeddings = Embeddings(settings, rngs, projects=False)
        if config.embedding_width != config.hidden_size:
            self.embeddings_project = settings.linear(
                config.embedding_width, config.hidden_size, rngs
            )
        self.encoder: Any = Encoder(settings, remat, rngs)

    @classmethod
    def _class_for(cls, config: BertConfig, checkpoint: Checkpoint[BertConfig] | None) -> Any:
        is_stored = checkpoint is None or ("pooler", "dense", "kernel") in checkpoint
        return PooledBertModel if config.variant.has_pooler and is_stored else BertModel

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        hidden = self.embeddings(batch, request.mode)
        if self.embeddings_project is not None:
            hidden = project(self.embeddings_project, hidden)
        return self.encoder(hidden, batch, request)

    def _freeze(self) -> None:
        for layer in self.encoder.layer:
            layer.attention.self.join()

    def _use_fp8(self) -> None:
        distance_bias = self.encoder.distance_bias()
        bias = {} if distance_bias is None else {"distance_bias": distance_bias}
        # With MPNet's first layer in FP8, one text in a thousand fell below a cosine of 0.99.
        layers = self.encoder.layer[self.config.model_type == "mpnet" :]
        self.encoder = Fp8Encoder(self.encoder, (Fp8Layer(x, bias) for x in layers))


class PooledBertModel(BertModel):
    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        super()._build(remat, rngs)
        self.pooler = Pooler(self.settings, rngs)

    def _with_summary(self, output: EncoderOutput, batch: Batch) -> EncoderOutput:
        summary = self.pooler(pooling.first(output.last_hidden_state, batch))
        return dataclasses.replace(output, pooler_output=summary[:, 0])


class Pooler(nnx.Module):
    def __init__(self, settings: Settings[BertConfig], rngs: nnx.Rngs) -> None:
        self.dense = settings.linear(settings.config.hidden_size, settings.config.hidden_size, rngs)

    def __call__(self, first: jax.Array) -> jax.Array:
        return activate("tanh", project(self.dense, first))


class Encoder(nnx.Module):
    relative_attention_bias: nnx.Embed | None = None

    def __init__(self, settings: Settings[BertConfig], remat: bool, rngs: nnx.Rngs) -> None:
        config = settings.config
        block = partial(
            PostNormBlock,
            settings,
            attention=SelfAttention,
            feed_forward=Intermediate,
            norm=LayerNorm,
            drops_after_attention=config.variant.drops_after_attention,
        )
        self.remat = remat
        self.layer = make_layers(
            lambda _, rngs: block(rngs), [None] * config.num_hidden_layers, rngs
        )
        if config.model_type == "mpnet":
            buckets = config.relative_attention_num_buckets or _BUCKETS.max() + 1
            self.relative_attention_bias = settings.embed(buckets, config.num_attention_heads, rngs)

    def distance_bias(self) -> jax.Array | None:
        table = self.relative_attention_bias
        return None if table is None else widen(all_gather(table.embedding[...]))[_BUCKETS].T

    def __call__(self, embedded: jax.Array, batch: Batch, request: Request) -> EncoderOutput:
        pattern = Pattern.of(batch, request.output_attentions, distance_bias=self.distance_bias())
        return run_blocks(self.layer, embedded, pattern, request, remat=self.remat)


def _mpnet_buckets(most: int = 128) -> np.ndarray:
    """For each distance. From 8 on there are two buckets to a doubling, here in exact integers."""
    distances = range(-most, most + 1)
    sizes = (abs(r) if abs(r) < 8 else min(15, 7 + (r * r // 64).bit_length()) for r in distances)
    return np.array([16 * (r < 0) + size for r, size in zip(distances, sizes, strict=True)])


_BUCKETS = _mpnet_buckets()
