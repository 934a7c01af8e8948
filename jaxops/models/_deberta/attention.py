"""Disentangled self-attention, from the hidden states to the context."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.dropout import DropoutMode
from jaxops._layers.projections import is_fusable, join, project, project_in_turn
from jaxops._layers.sequence import on_slices
from jaxops._layers.settings import Settings
from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._deberta.scores import attention_weights, score_scale
from jaxops.ops.flash_disentangled_attention import flash_disentangled_attention
from jaxops.ring import ring_disentangled_attention

# The position queries and keys, `[2*span, H, D]`, each None if no term reads it.
Positions = tuple[jax.Array | None, jax.Array | None]

# With this few tokens and channels a launch costs more than a copy, so one matmul for q, k and v
# beats three, even though it must be split afterwards.
_FEW_TOKENS, _FEW_CHANNELS = 512, 1024


class SelfAttention(nnx.Module):
    frozen_positions: nnx.Cache | None = None
    joined_projection: nnx.Cache | None = None

    def __init__(self, settings: Settings[DebertaConfig], rngs: nnx.Rngs) -> None:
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

    @property
    def ready_positions(self) -> dict[str, jax.Array]:
        return {} if self.frozen_positions is None else self.frozen_positions.get_value()

    @property
    def score_options(self) -> dict[str, Any]:
        config = self.settings.config
        return {
            "scale": score_scale(config),
            "max_position": config.max_position,
            "log_buckets": config.log_buckets,
        }

    def freeze_positions(self, table: jax.Array) -> None:
        """Projects the relative table now, for all later calls."""
        projections = self._position_projections()
        self.frozen_positions = nnx.Cache(
            {name: self._heads(project(p, table)) for name, p in projections.items()}
        )

    def join_projections(self) -> None:
        """Keeps the query, key and value projections side by side too, for short inputs."""
        is_narrow = self.settings.config.hidden_size <= _FEW_CHANNELS
        content = self.query_proj, self.key_proj, self.value_proj
        if is_narrow and (joined := join(*content, dtype=self.settings.dtype)):
            self.joined_projection = nnx.Cache(joined)

    def __call__(
        self,
        hidden: jax.Array,
        table: jax.Array | None,
        mask: jax.Array | None,
        mode: DropoutMode,
        output_attentions: bool,
    ) -> tuple[jax.Array, jax.Array | None]:
        """The context `[B, S, H * D]`, and the weights if they are asked for."""
        operands = self._operands(hidden, table, mode)
        q, k, v = operands["q"], operands["k"], operands["v"]
        positions = operands.get("pos_q"), operands.get("pos_k")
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
        drops = mode.drops(self.dropout)
        axis, key = self.settings.sequence_axis, mode.key(self.dropout) if drops else None
        options: dict[str, Any] = self.score_options | {
            "dropout_rate": self.dropout.rate if drops else 0.0,
            "implementation": self.settings.implementation,
        }
        if axis is None:
            return flash_disentangled_attention(
                q, k, v, *positions, mask=mask, dropout_key=key, **options
            )

        def in_ring(shared: Any, *by_token: Any) -> jax.Array:
            (positions, key), (q, k, v, mask) = shared, by_token
            return ring_disentangled_attention(
                q, k, v, *positions, axis_name=axis, mask=mask, dropout_key=key, **options
            )

        return on_slices(axis, in_ring, (positions, key), q, k, v, mask)

    def _operands(
        self, hidden: jax.Array, table: jax.Array | None, mode: DropoutMode
    ) -> dict[str, jax.Array]:
        """q, k and v, and whichever of pos_q and pos_k a term reads, split into heads."""
        content = {"q": self.query_proj, "k": self.key_proj, "v": self.value_proj}
        ready = self.ready_positions
        are_fusable = all(map(is_fusable, content.values()))
        tokens = hidden.shape[0] * hidden.shape[1]
        is_short = isinstance(tokens, int) and tokens <= _FEW_TOKENS
        if self.joined_projection is not None and are_fusable and is_short:
            kernel, bias = self.joined_projection.get_value()
            parts = jnp.split(hidden @ kernel + bias[None, None], len(content), axis=2)
            ready = ready | dict(zip(content, map(self._heads, parts), strict=True))
        calls = {name: (p, hidden) for name, p in content.items() if name not in ready}
        if self.needs_table and table is not None:
            table = mode.apply(self.pos_dropout, table)
            calls |= {name: (p, table) for name, p in self._position_projections().items()}
        projected = map(self._heads, project_in_turn(*calls.values()))
        return dict(zip(calls, projected, strict=True)) | ready

    def _position_projections(self) -> dict[str, nnx.Linear]:
        terms, shared = self.settings.config.position_terms, self.shares_projections
        projections = {}
        if "p2c" in terms:
            projections["pos_q"] = self.query_proj if shared else self.pos_query_proj
        if "c2p" in terms:
            projections["pos_k"] = self.key_proj if shared else self.pos_key_proj
        return projections

    def _heads(self, x: jax.Array) -> jax.Array:
        config = self.settings.config
        return x.reshape(*x.shape[:-1], config.num_attention_heads, config.head_dim)
