"""One DeBERTa layer. Attributes carry transformers' module names: they are the parameter tree."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxops._checkpoint.restore import read_rngs, restore
from jaxops._layers.batch import read_mask
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.feed_forward import Intermediate
from jaxops._layers.norm import LayerNorm
from jaxops._layers.pattern import Pattern
from jaxops._layers.post_norm import PostNormBlock, State
from jaxops._layers.projections import all_gather
from jaxops._layers.settings import Settings
from jaxops.core.call import Implementation
from jaxops.models._deberta.attention import DisentangledAttention
from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._deberta.names import DebertaCheckpoint


class DebertaLayer(PostNormBlock):
    """Disentangled self-attention and a feed-forward network, each with a residual LayerNorm.

    One parameter tree serves DeBERTa v1, v2 and v3:

        attention.self.{query_proj, key_proj, value_proj}.{kernel, bias}
        attention.self.{pos_query_proj, pos_key_proj}.{kernel, bias}    unless `share_att_key`
        attention.output.dense.{kernel, bias}    attention.output.LayerNorm.{scale, bias}
        intermediate.dense.{kernel, bias}
        output.dense.{kernel, bias}              output.LayerNorm.{scale, bias}

    v1 has no bias in `key_proj` and `pos_key_proj`. Any projection may be replaced by another
    module, such as `nnx.LoRALinear`. A new layer applies dropout until `eval()` is called.

    Args:
        config: the architecture.
        dtype: what the layer computes in and returns.
        param_dtype: what it stores.
        implementation: "cuda", "xla", or None for the kernels wherever they can run.
        rngs: for the initial parameters, and for dropout in calls that bring no `rngs`.
    """

    attention: Any

    def __init__(
        self,
        config: DebertaConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        settings = Settings.read(DebertaConfig, config, dtype, param_dtype, implementation)
        self.settings = settings
        super().__init__(
            settings,
            read_rngs(rngs),
            attention=DisentangledAttention,
            feed_forward=Intermediate,
            norm=LayerNorm,
        )

    @property
    def config(self) -> DebertaConfig:
        return self.settings.config

    @property
    def dtype(self) -> jnp.dtype:
        return self.settings.dtype

    @classmethod
    def from_state_dict(
        cls,
        config: DebertaConfig,
        tensors: Mapping[str, Any],
        *,
        prefix: str = "",
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        rngs: nnx.Rngs | None = None,
    ) -> Self:
        """A layer in eval mode, with the weights of a transformers checkpoint.

        `prefix` picks the layer out of `tensors`, as "deberta.encoder.layer.0." does.
        """
        build = partial(
            cls, config, dtype=dtype, param_dtype=param_dtype, implementation=implementation
        )
        return restore(build, DebertaCheckpoint(config, tensors, prefix), rngs=rngs)[0]

    def __call__(
        self,
        hidden: ArrayLike,
        rel_embeddings: ArrayLike | None,
        mask: ArrayLike | None = None,
        *,
        output_attentions: bool = False,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Any:
        """Returns the next hidden states, `[B, S, hidden_size]`.

        Args:
            hidden: `[B, S, hidden_size]`.
            rel_embeddings: `[2 * config.span, hidden_size]`, the encoder's table of relative
                positions, after its LayerNorm if it has one. None without relative attention.
            mask: bool or integer `[B, S]`. 0 is padding, whose rows of the result mean nothing.
                A token attends to those with its own value, so 1, 2, ... pack texts into a row.
            output_attentions: whether to return `(hidden, weights)`, with the `[B, H, S, S]`
                attention weights. They take memory that is quadratic in the length.
            deterministic: whether to skip dropout, whatever `train()` and `eval()` have set.
            rngs: where dropout takes its keys, instead of the layer's own streams.
        """
        hidden = jnp.asarray(hidden, self.dtype)
        table = (
            None if rel_embeddings is None else all_gather(jnp.asarray(rel_embeddings, self.dtype))
        )
        self._check_shapes(hidden, table)
        mask = read_mask("DebertaLayer: mask", mask, hidden.shape[:2])
        pattern = Pattern(mask, output_attentions, relative_table=table)
        (hidden, _), weights = self.forward(
            State(hidden), pattern, DropoutMode(deterministic, rngs)
        )
        return (hidden, weights) if output_attentions else hidden

    def _check_shapes(self, hidden: jax.Array, table: jax.Array | None) -> None:
        config = self.config
        if hidden.ndim != 3 or hidden.shape[-1] != config.hidden_size:
            raise ValueError(
                f"DebertaLayer: hidden must have shape [B, S, {config.hidden_size}], "
                f"but got {hidden.shape}."
            )
        expected, given = (2 * config.span, config.hidden_size), getattr(table, "shape", None)
        if self.attention.self.needs_table and given != expected:
            raise ValueError(
                f"DebertaLayer: rel_embeddings must have shape [2*span, hidden_size] = {expected}, "
                f"but got {given}."
            )
