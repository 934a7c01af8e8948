"""Disentangled self-attention, from the hidden states to the context."""

from functools import partial
from typing import Any

import jax
from flax import nnx

from jaxops._layers.attention import WithWeights, attend
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.pattern import Disentangled, Pattern
from jaxops._layers.projections import add_bias, project, project_in_turn
from jaxops._layers.self_attention import SelfAttention

# Wider models are not joined, since each device of a mesh would hold all of the joined weights.
_WIDEST_JOINED = 1024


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

    def join(self) -> None:
        if self.settings.config.hidden_size <= _WIDEST_JOINED:
            super().join()

    def freeze_positions(self, table: jax.Array) -> None:
        """Projects the relative table now, for all later calls."""
        projections = self._position_projections()
        self.frozen_positions = nnx.Cache(
            {name: self._heads(project(p, table)) for name, p in projections.items()}
        )

    def __call__(self, hidden: jax.Array, pattern: Pattern, mode: DropoutMode) -> WithWeights:
        calls = {}
        # Unlike BERT's, the weights are not joined in each call, which costs a pass for the bias.
        if not (joined := self.joined_weights(hidden.dtype)):
            calls = {name: (p, hidden) for name, p in zip("qkv", self.projections(), strict=True)}
        if self.needs_table and pattern.relative_table is not None:
            table = mode.apply(self.pos_dropout, pattern.relative_table)
            calls |= {name: (p, table) for name, p in self._position_projections().items()}
        projected = map(self._heads, project_in_turn(*calls.values()))
        found = dict(zip(calls, projected, strict=True)) | self.ready_positions
        qkv = self._project_joined(hidden, *joined) if joined else [found[name] for name in "qkv"]
        terms = Disentangled(found.get("pos_q"), found.get("pos_k"), **self.score_options)
        return attend(qkv, pattern, self.dropout, mode, self.settings, terms)

    def _project_joined(self, hidden: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        qkv = add_bias(hidden @ kernel, bias)
        return self._heads(qkv.reshape(*hidden.shape[:2], 3, len(bias) // 3))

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
