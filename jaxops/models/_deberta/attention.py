"""Disentangled self-attention, from the hidden states to the context."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
from flax import nnx

from jaxops._layers.attention import Qkv, WithWeights, attend
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.pattern import Disentangled, Pattern
from jaxops._layers.projections import add_bias, project_in_turn
from jaxops._layers.self_attention import SelfAttention


class DisentangledAttention(SelfAttention):
    projection_names = ("query_proj", "key_proj", "value_proj")
    frozen_positions: nnx.Cache | None = None

    def _build_projections(self, rngs: nnx.Rngs) -> None:
        settings, config = self.settings, self.settings.config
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

    def __setattr__(self, name: str, value: Any) -> None:
        # Positions that the old projection made would no longer be right.
        if name.endswith("_proj") and {name, "frozen_positions"} <= vars(self).keys():
            del self.frozen_positions
        super().__setattr__(name, value)

    @property
    def needs_table(self) -> bool:
        return bool(self.settings.config.position_terms) and self.frozen_positions is None

    @property
    def ready_positions(self) -> dict[str, jax.Array]:
        return {} if self.frozen_positions is None else self.frozen_positions.get_value()

    @property
    def score_options(self) -> dict[str, Any]:
        config = self.settings.config
        # Checkpoints count the terms of pos_att_type even when relative attention is off.
        terms = [term for term in config.pos_att_type if config.is_v1 or term != "p2p"]
        return {
            "scale": (config.head_dim * (1 + len(terms))) ** -0.5,
            "max_position": config.max_position,
            "log_buckets": config.log_buckets,
        }

    def freeze_positions(self, table: jax.Array) -> None:
        """Projects the relative table now, for all later calls."""
        self.frozen_positions = nnx.Cache(self._project_table(table))

    def __call__(self, hidden: jax.Array, pattern: Pattern, mode: DropoutMode) -> WithWeights:
        qkv: Qkv
        if weights := self.qkv_weights(hidden.dtype):
            qkv = add_bias(hidden @ weights[0], weights[1])
            qkv = self._heads(qkv.reshape(*hidden.shape[:2], 3, qkv.shape[2] // 3))
        else:
            qkv = self._project_to_heads(self.projections(), hidden)
        positions = self.ready_positions
        if self.needs_table and pattern.relative_table is not None:
            positions = self._project_table(mode.apply(self.pos_dropout, pattern.relative_table))
        terms = Disentangled(positions.get("pos_q"), positions.get("pos_k"), **self.score_options)
        return attend(qkv, pattern, self.dropout, mode, self.settings, terms)

    def _project_table(self, table: jax.Array) -> dict[str, jax.Array]:
        """Whichever of pos_q and pos_k a term reads."""
        projections = self._position_projections()
        projected = self._project_to_heads(projections.values(), table)
        return dict(zip(projections, projected, strict=True))

    def _project_to_heads(self, projections: Iterable[Any], x: jax.Array) -> list[jax.Array]:
        return [self._heads(each) for each in project_in_turn(*((p, x) for p in projections))]

    def _position_projections(self) -> dict[str, nnx.Linear]:
        terms, shared = self.settings.config.position_terms, self.shares_projections
        query, key, _ = self.projections()
        projections = {}
        if "p2c" in terms:
            projections["pos_q"] = query if shared else self.pos_query_proj
        if "c2p" in terms:
            projections["pos_k"] = key if shared else self.pos_key_proj
        return projections

    def _heads(self, x: jax.Array) -> jax.Array:
        config = self.settings.config
        return x.reshape(*x.shape[:-1], config.num_attention_heads, config.head_dim)
