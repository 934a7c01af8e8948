"""Disentangled self-attention, from the hidden states to the context."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops.models._dropout import DropoutMode
from jaxops.models._projections import project
from jaxops.models._scores import attention_weights, score_scale
from jaxops.models._settings import Settings
from jaxops.ops.flash_disentangled_attention import flash_disentangled_attention

# The position queries and keys, `[2*span, H, D]`, each None if no term reads it.
Positions = tuple[jax.Array | None, jax.Array | None]


class SelfAttention(nnx.Module):
    frozen_positions: nnx.Cache | None = None

    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.settings = settings
        self.shares_projections = config.share_att_key and not config.is_v1
        projection = partial(
            settings.linear, config.hidden_size, config.num_attention_heads * config.head_dim, rngs
        )
        self.query_proj = projection()
        self.key_proj = projection(use_bias=not config.is_v1)
        self.value_proj = projection()
        if "p2c" in config.position_terms and not self.shares_projections:
            self.pos_query_proj = projection()
        if "c2p" in config.position_terms and not self.shares_projections:
            self.pos_key_proj = projection(use_bias=not config.is_v1)
        self.pos_dropout = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)
        self.dropout = nnx.Dropout(config.attention_probs_dropout_prob, rngs=rngs)

    @property
    def needs_table(self) -> bool:
        return bool(self.settings.config.position_terms) and self.frozen_positions is None

    def freeze_positions(self, table: jax.Array) -> None:
        """Projects the relative table now, for all later calls."""
        self.frozen_positions = nnx.Cache(self._project_table(table))

    def __call__(
        self,
        hidden: jax.Array,
        table: jax.Array | None,
        mask: jax.Array | None,
        mode: DropoutMode,
        output_attentions: bool,
    ) -> tuple[jax.Array, jax.Array | None]:
        """The context `[B, S, H * D]`, and the weights if they are asked for."""
        q = self._heads(self.query_proj, hidden)
        k = self._heads(self.key_proj, hidden)
        v = self._heads(self.value_proj, hidden)
        positions = self._positions(table, mode)
        if not output_attentions:
            return jax.lax.collapse(self._attend(q, k, v, positions, mask, mode), 2), None
        weights = attention_weights(q, k, *positions, mask, self.settings)
        weights = mode.apply(self.dropout, weights).astype(v.dtype)
        return jax.lax.collapse(jnp.einsum("bhqk,bkhd->bqhd", weights, v), 2), weights

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        positions: Positions,
        mask: jax.Array | None,
        mode: DropoutMode,
    ) -> jax.Array:
        config, drops = self.settings.config, mode.drops(self.dropout)
        return flash_disentangled_attention(
            q,
            k,
            v,
            *positions,
            mask=mask,
            scale=score_scale(config),
            max_position=config.max_position,
            log_buckets=config.log_buckets,
            dropout_rate=self.dropout.rate if drops else 0.0,
            dropout_key=mode.key(self.dropout) if drops else None,
            implementation=self.settings.implementation,
        )

    def _positions(self, table: jax.Array | None, mode: DropoutMode) -> Positions:
        if self.frozen_positions is not None:
            return self.frozen_positions.get_value()
        if table is None:
            return None, None
        return self._project_table(mode.apply(self.pos_dropout, table))

    def _project_table(self, table: jax.Array) -> Positions:
        terms, shared = self.settings.config.position_terms, self.shares_projections
        pos_q = pos_k = None
        if "p2c" in terms:
            pos_q = self._heads(self.query_proj if shared else self.pos_query_proj, table)
        if "c2p" in terms:
            pos_k = self._heads(self.key_proj if shared else self.pos_key_proj, table)
        return pos_q, pos_k

    def _heads(self, projection: nnx.Module, x: jax.Array) -> jax.Array:
        config = self.settings.config
        return project(projection, x).reshape(
            *x.shape[:-1], config.num_attention_heads, config.head_dim
        )
