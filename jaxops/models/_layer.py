"""One DeBERTa layer. Attributes carry transformers' module names: they are the parameter tree."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.call import Implementation
from jaxops.models._activations import activate
from jaxops.models._attention import attend
from jaxops.models._checkpoint import restore
from jaxops.models._config import DebertaConfig
from jaxops.ops.skip_layer_norm import skip_layer_norm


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
        self.config = config
        self.dtype = settings.dtype
        self.attention = Attention(settings, rngs)
        self.intermediate = Intermediate(settings, rngs)
        self.output = Output(config.intermediate_size, settings, rngs)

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
        return restore(build, config, tensors, prefix, nnx.Rngs(0) if rngs is None else rngs)

    def __call__(
        self,
        hidden: ArrayLike,
        rel_embeddings: ArrayLike | None,
        mask: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> jax.Array:
        """Returns the next hidden states, `[B, S, hidden_size]`.

        Args:
            hidden: `[B, S, hidden_size]`.
            rel_embeddings: `[2 * config.span, hidden_size]`, the encoder's table of relative
                positions, after its LayerNorm if it has one. None without relative attention.
            mask: bool or integer `[B, S]`. 0 is padding, whose rows of the result mean nothing.
                A token attends to those with its own value, so 1, 2, ... pack texts into a row.
            deterministic: whether to skip dropout, whatever `train()` and `eval()` have set.
            rngs: where dropout takes its keys, instead of the layer's own streams.
        """
        hidden = jnp.asarray(hidden, self.dtype)
        table = None if rel_embeddings is None else jnp.asarray(rel_embeddings, self.dtype)
        mask = None if mask is None else jnp.asarray(mask)
        _check_inputs(self.config, hidden, table, mask)
        mode = DropoutMode(deterministic, rngs)
        hidden = self.attention(hidden, table, mask, mode)
        return self.output(self.intermediate(hidden), hidden, mode)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What every part of a layer is built with."""

    config: DebertaConfig
    dtype: jnp.dtype
    param_dtype: jnp.dtype
    implementation: Implementation

    def linear(self, inputs: int, outputs: int, rngs: nnx.Rngs, *, bias: bool = True) -> nnx.Linear:
        return nnx.Linear(
            inputs,
            outputs,
            use_bias=bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=nnx.initializers.normal(self.config.initializer_range),
            rngs=rngs,
        )


@dataclasses.dataclass(frozen=True)
class DropoutMode:
    """What one call says about dropout. None leaves the matter to each `nnx.Dropout`."""

    deterministic: bool | None
    rngs: nnx.Rngs | None

    def __post_init__(self) -> None:
        if isinstance(self.rngs, jax.Array):
            raise TypeError(
                "rngs must be an nnx.Rngs, but got a key, which every dropout would share. "
                "Pass nnx.Rngs(dropout=key)."
            )

    def drops(self, dropout: nnx.Dropout) -> bool:
        off = dropout.deterministic if self.deterministic is None else self.deterministic
        return dropout.rate > 0 and not off

    def apply(self, dropout: nnx.Dropout, x: jax.Array) -> jax.Array:
        return dropout(x, deterministic=self.deterministic, rngs=self.rngs)


class Attention(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.self = SelfAttention(settings, rngs)
        self.output = Output(config.num_attention_heads * config.head_dim, settings, rngs)

    def __call__(
        self, hidden: jax.Array, table: jax.Array | None, mask: jax.Array | None, mode: DropoutMode
    ) -> jax.Array:
        return self.output(self.self(hidden, table, mask, mode), hidden, mode)


class SelfAttention(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.settings = settings
        self.shares_projections = config.share_att_key and not config.is_v1
        projection = partial(
            settings.linear, config.hidden_size, config.num_attention_heads * config.head_dim, rngs
        )
        self.query_proj = projection()
        self.key_proj = projection(bias=not config.is_v1)
        self.value_proj = projection()
        if "p2c" in config.position_terms and not self.shares_projections:
            self.pos_query_proj = projection()
        if "c2p" in config.position_terms and not self.shares_projections:
            self.pos_key_proj = projection(bias=not config.is_v1)
        self.pos_dropout = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)
        self.dropout = nnx.Dropout(config.attention_probs_dropout_prob, rngs=rngs)

    def __call__(
        self, hidden: jax.Array, table: jax.Array | None, mask: jax.Array | None, mode: DropoutMode
    ) -> jax.Array:
        context = attend(
            self._heads(self.query_proj(hidden)),
            self._heads(self.key_proj(hidden)),
            self._heads(self.value_proj(hidden)),
            *self._position_tables(table, mode),
            mask=mask,
            dropout=partial(mode.apply, self.dropout),
            config=self.settings.config,
            implementation=self.settings.implementation,
        )
        return jax.lax.collapse(context, 2)

    def _position_tables(
        self, table: jax.Array | None, mode: DropoutMode
    ) -> tuple[jax.Array | None, jax.Array | None]:
        """The position queries and keys, each None if no term reads it."""
        if table is None:
            return None, None
        table = mode.apply(self.pos_dropout, table)
        terms, shared = self.settings.config.position_terms, self.shares_projections
        pos_q = pos_k = None
        if "p2c" in terms:
            pos_q = self._heads((self.query_proj if shared else self.pos_query_proj)(table))
        if "c2p" in terms:
            pos_k = self._heads((self.key_proj if shared else self.pos_key_proj)(table))
        return pos_q, pos_k

    def _heads(self, x: jax.Array) -> jax.Array:
        config = self.settings.config
        x = x.astype(self.settings.dtype)  # A replaced projection may return another dtype.
        return x.reshape(*x.shape[:-1], config.num_attention_heads, config.head_dim)


class Intermediate(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.activation = config.hidden_act
        self.dense = settings.linear(config.hidden_size, config.intermediate_size, rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return activate(self.activation, self.dense(hidden))


class Output(nnx.Module):
    """The end of a sublayer: `LayerNorm(dropout(dense(x)) + skip)`."""

    def __init__(self, width: int, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.dense = settings.linear(width, config.hidden_size, rngs)
        self.dropout = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)
        self.LayerNorm = SkipLayerNorm(settings)

    def __call__(self, x: jax.Array, skip: jax.Array, mode: DropoutMode) -> jax.Array:
        dense = self.dense
        # The norm can add the bias only if nothing comes between the two. The test is for the exact
        # type, since a subclass such as nnx.LoRALinear computes more than its kernel says.
        if type(dense) is not nnx.Linear or dense.bias is None or mode.drops(self.dropout):
            return self.LayerNorm(mode.apply(self.dropout, dense(x)), skip)
        x, kernel = dense.promote_dtype((x, dense.kernel[...]), dtype=dense.dtype)
        product = dense.dot_general(x, kernel, (((2,), (0,)), ((), ())), precision=dense.precision)
        return self.LayerNorm(product, skip, dense.bias[...])


class SkipLayerNorm(nnx.Module):
    """`skip_layer_norm`, with the parameters of an `nnx.LayerNorm`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.scale = nnx.Param(jnp.ones(settings.config.hidden_size, settings.param_dtype))
        self.bias = nnx.Param(jnp.zeros(settings.config.hidden_size, settings.param_dtype))

    def __call__(self, x: jax.Array, skip: jax.Array, x_bias: jax.Array | None = None) -> jax.Array:
        def readable(vector: jax.Array) -> jax.Array:
            return vector if vector.dtype == skip.dtype else vector.astype(jnp.float32)

        return skip_layer_norm(
            x.astype(skip.dtype),
            skip,
            readable(self.scale[...]),
            readable(self.bias[...]),
            bias=None if x_bias is None else readable(x_bias),
            eps=self.settings.config.layer_norm_eps,
            implementation=self.settings.implementation,
        )


def _check_inputs(
    config: DebertaConfig, hidden: jax.Array, table: jax.Array | None, mask: jax.Array | None
) -> None:
    if hidden.ndim != 3 or hidden.shape[-1] != config.hidden_size:
        raise ValueError(
            f"DebertaLayer: hidden must have shape [B, S, {config.hidden_size}], "
            f"but got {hidden.shape}."
        )
    expected, given = (2 * config.span, config.hidden_size), getattr(table, "shape", None)
    if config.position_terms and given != expected:
        raise ValueError(
            f"DebertaLayer: rel_embeddings must have shape [2*span, hidden_size] = {expected}, "
            f"but got {given}."
        )
    if mask is not None and mask.shape != hidden.shape[:2]:
        raise ValueError(
            f"DebertaLayer: mask must have shape [B, S] = {hidden.shape[:2]}, but got "
            f"{mask.shape}. Pass the tokenizer's attention_mask as it is."
        )
    if mask is not None and not jnp.isdtype(mask.dtype, ("bool", "integral")):
        raise TypeError(
            f"DebertaLayer: mask must be bool or integer, but got {mask.dtype}. "
            "It is not added to the scores: 0 is padding, and 1, 2, ... number the texts."
        )
