"""The description of a layer's attention: which keys a query sees, and what positions add."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax

from jaxops._layers.batch import Batch
from jaxops._layers.sequence import across_tokens
from jaxops.ops._attention.key_ranges import find_key_tiles

# Where a mask's texts lie takes a sort to find. Shorter rows are sooner searched by attention.
_LONG_ROW = 4096
# In a row this short, no key would be skipped.
_SHORT_ROW = 128


class Disentangled(NamedTuple):
    """DeBERTa's terms, as `flash_disentangled_attention` takes them."""

    pos_q: jax.Array | None
    pos_k: jax.Array | None
    scale: float
    max_position: int
    log_buckets: bool


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Made once for all the layers that share it.

    Attributes:
        segments: `[R, S]`. A query sees the keys of its own text.
        output_attentions: whether the weights are wanted too.
        key_tiles: where those keys lie, so that attention need not search the row.
        key_segments: the same for the keys, if some tokens are none.
        is_causal: whether a query sees no later key.
        window: how far to either side a query sees.
        scale: multiplies the scores, by default `1 / sqrt(D)`.
        distance_bias: `[H, distances]`, added to the scores.
        rotation: `[R, S, D]`, the cosines and sines by which queries and keys turn.
        relative_table: DeBERTa's, which each layer projects into its `Disentangled` terms.
    """

    segments: jax.Array | None
    output_attentions: bool = False
    key_tiles: jax.Array | None = None
    key_segments: jax.Array | None = None
    is_causal: bool = False
    window: int | None = None
    scale: float | None = None
    distance_bias: jax.Array | None = None
    rotation: jax.Array | None = None
    relative_table: jax.Array | None = None

    @classmethod
    def of(cls, batch: Batch, output_attentions: bool = False, **fields: Any) -> Self:
        segments, length, key_tiles = batch.segments, batch.ids.shape[1], None
        is_long = isinstance(length, int) and length >= _LONG_ROW
        is_flat = batch.is_end_to_end and length > _SHORT_ROW
        if is_flat or (is_long and segments is not None and segments.dtype != bool):
            key_tiles = across_tokens(find_key_tiles, batch.first_columns, batch.last_columns)
        return cls(segments, output_attentions, key_tiles, batch.key_segments, **fields)

    @property
    def mask(self) -> Any:
        """As the ops take it."""
        return self.segments if self.key_segments is None else (self.segments, self.key_segments)
