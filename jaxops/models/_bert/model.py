"""The encoder. Attributes carry the module names of transformers' BERT, as the parameter tree."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._checkpoint.tensors import Checkpoint
from jaxops._layers import pooling
from jaxops._layers.activations import activate
from jaxops._layers.attention import Pattern, attend
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.embeddings import Embeddings
from jaxops._layers.encoder import EncoderModel, Request, make_layers, run_layer
from jaxops._layers.feed_forward import Intermediate, OutputProjection, feed_forward_sublayer
from jaxops._layers.fp8 import Fp8Encoder, Fp8Layer
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.projections import add_bias, all_gather, is_fusable, join, project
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
            layer.attention.self.freeze()

    def _use_fp8(self) -> None:
        distance_bias = self.encoder.distance_bias()
        bias = {} if distance_bias is None else {"distance_bias": distance_bias}
        # With MPNet's first layer in FP8, one text in a thousand fell below a cosine of 0.99.
        layers = self.encoder.layer[self.config.model_type == "mpnet" :]
        self.encoder = Fp8Encoder(
            self.encoder, (Fp8Layer(x, x.attention.self.projections, bias) for x in layers)
        )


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
        self.remat = remat
        self.layer = make_layers(
            lambda _, rngs: Layer(settings, rngs), [None] * config.num_hidden_layers, rngs
        )
        if config.model_type == "mpnet":
            buckets = config.relative_attention_num_buckets or _BUCKETS.max() + 1
            self.relative_attention_bias = settings.embed(buckets, config.num_attention_heads, rngs)

    def distance_bias(self) -> jax.Array | None:
        table = self.relative_attention_bias
        return None if table is None else widen(all_gather(table.embedding[...]))[_BUCKETS].T

    def __call__(self, embedded: jax.Array, batch: Batch, request: Request) -> EncoderOutput:
        pattern = Pattern(
            batch.segments, request.output_attentions, distance_bias=self.distance_bias()
        )

        def run(layer: Layer, mode: DropoutMode, hidden: jax.Array) -> Any:
            return layer(hidden, pattern, mode)

        states, attentions = [embedded], []
        for layer in self.layer:
            hidden, weights = run_layer(run, layer, request.mode, states[-1], remat=self.remat)
            states.append(hidden)
            attentions.append(weights)
        return request.output(states, attentions)


class Layer(nnx.Module):
    def __init__(self, settings: Settings[BertConfig], rngs: nnx.Rngs) -> None:
        self.attention = Attention(settings, rngs)
        self.intermediate = Intermediate(settings.config.intermediate_size, settings, rngs)
        self.output = OutputProjection(settings.config.intermediate_size, settings, rngs)

    def __call__(
        self, hidden: jax.Array, pattern: Pattern, mode: DropoutMode
    ) -> tuple[jax.Array, jax.Array | None]:
        context, weights = self.attention.self(hidden, pattern, mode)
        hidden = self.attention.output(context, hidden, mode)
        return feed_forward_sublayer(self.intermediate, self.output, hidden, mode), weights


class Attention(nnx.Module):
    """A level of the parameter tree."""

    def __init__(self, settings: Settings[BertConfig], rngs: nnx.Rngs) -> None:
        config = settings.config
        self.self = SelfAttention(settings, rngs)
        self.output = OutputProjection(
            config.hidden_size, settings, rngs, drops=config.variant.drops_after_attention
        )


class SelfAttention(nnx.Module):
    joined_projection: nnx.Cache | None = None

    def __init__(self, settings: Settings[BertConfig], rngs: nnx.Rngs) -> None:
        config = settings.config
        self.settings = settings
        self.query, self.key, self.value = (
            settings.linear(config.hidden_size, config.hidden_size, rngs) for _ in range(3)
        )
        self.dropout = nnx.Dropout(config.attention_probs_dropout_prob, rngs=rngs)

    @property
    def projections(self) -> tuple[nnx.Linear, ...]:
        return self.query, self.key, self.value

    def freeze(self) -> None:
        if joined := join(*self.projections, dtype=self.settings.dtype):
            self.joined_projection = nnx.Cache(joined)

    def __call__(
        self, hidden: jax.Array, pattern: Pattern, mode: DropoutMode
    ) -> tuple[jax.Array, jax.Array | None]:
        config = self.settings.config
        shape = *hidden.shape[:2], 3, config.num_attention_heads, config.head_dim
        return attend(
            self._project(hidden).reshape(shape), pattern, self.dropout, mode, self.settings
        )

    def _project(self, hidden: jax.Array) -> jax.Array:
        """One GEMM, unless a user has replaced a projection."""
        projections = self.projections
        if self.joined_projection is not None and all(map(is_fusable, projections)):
            joined = self.joined_projection.get_value()
        elif not (joined := join(*projections, dtype=hidden.dtype)):
            return jnp.concatenate([project(each, hidden) for each in projections], axis=2)
        return add_bias(hidden @ joined[0], joined[1])


def _mpnet_buckets(reach: int = 128) -> np.ndarray:
    """For each distance. From 8 on there are two buckets to a doubling, here in exact integers."""
    distances = range(-reach, reach + 1)
    sizes = (abs(r) if abs(r) < 8 else min(15, 7 + (r * r // 64).bit_length()) for r in distances)
    return np.array([16 * (r < 0) + size for r, size in zip(distances, sizes, strict=True)])


_BUCKETS = _mpnet_buckets()
