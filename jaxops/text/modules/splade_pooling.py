"""SPLADE's weight for each word: the maximum or the sum of `log(1 + relu(logit))` over a text."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._layers import pooling
from jaxops._layers.batch import Batch
from jaxops._layers.sparse_head import largest_weights, pooled_logits
from jaxops.ops._gemm.sparse_head import splade_weight
from jaxops.text.modules.module import WORD_LOGITS, Context, Folder, Module


class SpladePooling(Module):
    takes, package = WORD_LOGITS, "sparse_encoder.models"

    def __init__(self, folder: Folder, width: int) -> None:
        super().__init__(folder, width)
        fields = folder.config(
            harmless=("embedding_dimension", "word_embedding_dimension", "chunk_size"),
            fixed={
                "pooling_strategy": ["max", "sum"],
                "activation_function": ["relu", "log1p_relu"],
            },
        )
        self.strategy = fields.get("pooling_strategy", "max")
        self.activation = fields.get("activation_function", "relu")

    def __call__(self, x: Any, context: Context) -> jax.Array:
        if self.strategy == "sum":
            return pooled_logits(x, context.batch, self._total)
        return self._damped(largest_weights(x, context.batch, context.implementation))

    def config(self) -> dict[str, Any]:
        return {"pooling_strategy": self.strategy, "activation_function": self.activation}

    def _total(self, logits: jax.Array, batch: Batch) -> jax.Array:
        return pooling.total(self._damped(splade_weight(logits)), batch)

    def _damped(self, weights: jax.Array) -> jax.Array:
        return jnp.log1p(weights) if self.activation == "log1p_relu" else weights
