"""One DeBERTa layer. Attributes carry transformers' module names: they are the parameter tree."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.call import Implementation
from jaxops.models._checkpoint.restore import restore
from jaxops.models._checkpoint.tensors import Checkpoint
from jaxops.models._deberta.attention import SelfAttention
from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._layers.activations import ERF_GELUS, activate
from jaxops.models._layers.dropout import DropoutMode
from jaxops.models._layers.norm import LayerNorm
from jaxops.models._layers.projections import bare_weights, project, project_before_bias, whole
from jaxops.models._layers.settings import Settings
from jaxops.models._layers.texts import read_mask
from jaxops.ops._gemm.dense_gelu import dense_gelu
from jaxops.ops._gemm.feed_forward import feed_forward
from jaxops.ops.bias_gelu import bias_gelu


class DebertaLayer(nnx.Module):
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

    def __init__(
        self,
        config: DebertaConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        settings = Settings(config, jnp.dtype(dtype), jnp.dtype(param_dtype), implementation)
        self.settings = settings
        self.attention = Attention(settings, rngs)
        self.intermediate = Intermediate(config.intermediate_size, settings, rngs)
        self.output = Output(config.intermediate_size, settings, rngs)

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
        return restore(build, Checkpoint(config, tensors, prefix), rngs=rngs)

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
        table = None if rel_embeddings is None else whole(jnp.asarray(rel_embeddings, self.dtype))
        self._check_shapes(hidden, table)
        mask = read_mask("DebertaLayer: mask", mask, hidden.shape[:2])
        mode = DropoutMode(deterministic, rngs)

        context, weights = self.attention.self(hidden, table, mask, mode, output_attentions)
        hidden = self.attention.output(context, hidden, mode)
        hidden = self._feed_forward(hidden, mode)
        return (hidden, weights) if output_attentions else hidden

    def _feed_forward(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        """Both projections as one op, unless a user has replaced any of their parts."""
        first, second = self.intermediate, self.output
        if (
            (type(first), type(second)) == (Intermediate, Output)
            and (up := first.gelu_weights(hidden.dtype))
            and (down := bare_weights(second.dense, hidden.dtype))
        ):
            implementation = first.settings.implementation
            product = feed_forward(hidden, *up, down[0], implementation=implementation)
            return second.finish(product, down[1], hidden, mode)
        return second(first(hidden), hidden, mode)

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


class Attention(nnx.Module):
    """A level of the parameter tree."""

    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.self = SelfAttention(settings, rngs)
        self.output = Output(config.num_attention_heads * config.head_dim, settings, rngs)


class Intermediate(nnx.Module):
    """`activation(dense(x))`, from the hidden size to `width`."""

    def __init__(self, width: int, settings: Settings, rngs: nnx.Rngs) -> None:
        self.settings = settings
        self.dense = settings.linear(settings.config.hidden_size, width, rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        settings = self.settings
        if settings.config.hidden_act not in ERF_GELUS:
            return activate(settings.config.hidden_act, project(self.dense, hidden))
        if weights := self.gelu_weights(hidden.dtype):
            return dense_gelu(hidden, *weights, implementation=settings.implementation)
        product, bias = project_before_bias(self.dense, hidden)
        bias = None if bias is None else settings.readable(bias)
        return bias_gelu(product, bias, implementation=settings.implementation)

    def gelu_weights(self, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array] | None:
        """The kernel and bias, if this is `gelu(x @ kernel + bias)` in `dtype`."""
        weights = self.settings.config.hidden_act in ERF_GELUS and bare_weights(self.dense, dtype)
        return (weights[0], self.settings.readable(weights[1])) if weights else None


class Output(nnx.Module):
    """The end of a sublayer: `LayerNorm(dropout(dense(x)) + skip)`."""

    def __init__(self, width: int, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.dense = settings.linear(width, config.hidden_size, rngs)
        self.dropout = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)
        self.LayerNorm = LayerNorm(config.hidden_size, settings)

    def __call__(self, x: jax.Array, skip: jax.Array, mode: DropoutMode) -> jax.Array:
        return self.finish(*project_before_bias(self.dense, x), skip, mode)

    def finish(
        self, product: jax.Array, bias: jax.Array | None, skip: jax.Array, mode: DropoutMode
    ) -> jax.Array:
        # The norm can add the bias only if nothing comes between the two.
        if mode.drops(self.dropout) and bias is not None:
            product, bias = product + whole(bias).astype(product.dtype)[None, None], None
        return self.LayerNorm.of_sum(mode.apply(self.dropout, product), skip, bias)
