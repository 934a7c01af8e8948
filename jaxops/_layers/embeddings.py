"""From token ids to the first hidden states."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._checkpoint.config import Config
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.norm import LayerNorm
from jaxops._layers.projections import all_gather, all_gathered, project
from jaxops._layers.sequence import on_slices, split_tokens
from jaxops._layers.settings import Settings
from jaxops.ops._fp8.norms import Normed, fp8_embed_layer_norm
from jaxops.ops._numerics import widen
from jaxops.ops.embed_layer_norm import embed_layer_norm


class Embeddings(nnx.Module):
    """Words, and whichever of absolute positions and token types the config has.

    With `projects`, a sum that is narrower than the hidden states is projected before its norm.
    """

    position_embeddings: nnx.Embed | None = None
    token_type_embeddings: nnx.Embed | None = None
    embed_proj: nnx.Linear | None = None

    def __init__(self, settings: Settings[Any], rngs: nnx.Rngs, *, projects: bool) -> None:
        config, width = settings.config, settings.config.embedding_width
        self.word_embeddings = settings.words(rngs)
        if config.has_absolute_positions:
            self.position_embeddings = settings.embed(config.max_position_embeddings, width, rngs)
        if config.token_types:
            self.token_type_embeddings = settings.embed(config.token_types, width, rngs)
        if projects and width != config.hidden_size:
            self.embed_proj = settings.linear(width, config.hidden_size, rngs, use_bias=False)
        self.LayerNorm = LayerNorm(config.hidden_size if projects else width, settings)
        self.dropout = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)

    def __call__(self, batch: Batch, mode: DropoutMode) -> jax.Array:
        return mode.apply(self.dropout, embed(self.parts(), batch))

    def parts(self) -> "Parts":
        tables = self.position_embeddings, self.token_type_embeddings
        return Parts(self.word_embeddings, self.LayerNorm, *tables, self.embed_proj)


class Parts(NamedTuple):
    words: nnx.Embed
    norm: Any  # A `LayerNorm`, but for `word_vectors`.
    positions: nnx.Embed | None = None
    types: nnx.Embed | None = None
    projection: nnx.Linear | None = None


def embed(parts: Parts, batch: Batch) -> jax.Array:
    """The norm of the sum of the tables' rows, and zeros for padding. In FP8 maybe `Normed`."""
    settings, tokens = parts.norm.settings, batch.ids
    axis = settings.sequence_axis
    type_ids = None if parts.types is None else batch.type_ids
    position_ids = None if parts.positions is None else batch.position_ids
    if parts.positions is not None and position_ids is None:
        position_ids = _rows_of_table(settings.config, batch)
    tables = parts.words, parts.positions, parts.types
    are_plain = all(table is None or type(table) is nnx.Embed for table in tables)
    if not are_plain or tokens.ndim == 3 or parts.projection is not None:
        return split_tokens(
            axis, _step_by_step(parts, tokens, batch.segments, type_ids, position_ids)
        )
    if axis is None:
        return _in_one_kernel(parts, tokens, batch.segments, type_ids, position_ids)
    if position_ids is not None:
        position_ids = jnp.broadcast_to(position_ids, tokens.shape)
    by_token = tokens, batch.segments, type_ids, position_ids
    return split_tokens(axis, on_slices(axis, _in_one_kernel, parts, *by_token))


def word_vectors(
    words: nnx.Embed, batch: Batch, settings: Settings[Any], scale: float = 1
) -> jax.Array:
    """The table's rows times `scale`, or a caller's vectors as they are. Zeros for padding."""
    vectors = batch.ids if batch.ids.ndim == 3 else scale * _look_up(words, batch.ids)
    if batch.segments is not None:
        vectors = _zero_padding(vectors, batch.segments)
    return split_tokens(settings.sequence_axis, vectors.astype(settings.dtype))


def _rows_of_table(config: Config, batch: Batch) -> jax.Array:
    """Where each token finds its absolute position."""
    first, limit, length = config.first_position, config.longest_text or 0, batch.ids.shape[1]
    mask, positions = batch.segments, batch.positions
    if mask is None:
        _check_text_length(length, limit)
        return first + positions
    if not first and not batch.is_end_to_end:
        # A row that transformers could run counts from its first column, as it does there.
        restarts = ((mask != 0) & (mask != 1)).any(1, keepdims=True) | (length > limit)
        columns = jnp.where(mask != 0, jnp.arange(length, dtype=jnp.int32)[None], 0)
        positions = jnp.where(restarts, batch.columns_in_text, columns)
    # A traced mask cannot be checked. There a position past the table gives NaN.
    if length > limit and not isinstance(positions, jax.core.Tracer):
        _check_text_length(int(positions.max(initial=0)) + 1, limit)
    return first + positions


def _in_one_kernel(
    parts: Parts,
    ids: jax.Array,
    mask: jax.Array | None,
    type_ids: jax.Array | None,
    position_ids: jax.Array | None,
) -> Any:
    settings = parts.norm.settings
    gamma, beta = parts.norm.weights()
    arguments: dict[str, Any] = {
        "token_ids": ids,
        "word_table": parts.words.embedding[...],
        "gamma": gamma,
        "beta": beta,
        "type_ids": type_ids,
        "type_table": None if parts.types is None else parts.types.embedding[...],
        "position_ids": None if position_ids is None else jnp.broadcast_to(position_ids, ids.shape),
        "position_table": None if parts.positions is None else parts.positions.embedding[...],
        "mask": mask,
        "eps": settings.config.layer_norm_eps,
        "implementation": settings.implementation,
    }
    if settings.precision and settings.config.embedding_width == settings.config.hidden_size:
        return Normed(**fp8_embed_layer_norm(**arguments))
    return embed_layer_norm(**arguments, dtype=settings.dtype)


def _step_by_step(
    parts: Parts,
    tokens: jax.Array,
    mask: jax.Array | None,
    type_ids: jax.Array | None,
    position_ids: jax.Array | None,
) -> jax.Array:
    total = widen(tokens) if tokens.ndim == 3 else _look_up(parts.words, tokens)
    if parts.positions is not None and position_ids is not None:
        total += _look_up(parts.positions, position_ids)
    if parts.types is not None:
        total += _look_up(
            parts.types, jnp.zeros((1, 1), jnp.int32) if type_ids is None else type_ids
        )
    if mask is not None:  # Before the arithmetic too, so that a NaN reaches no gradient.
        total = _zero_padding(total, mask)
    if parts.projection is not None:
        total = project(parts.projection, total.astype(parts.norm.settings.dtype))
    hidden = parts.norm(total)
    return hidden if mask is None else _zero_padding(hidden, mask)


def _check_text_length(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(
            f"This model has absolute positions for {limit} tokens (max_position_embeddings), "
            f"but got a text of {length}. Truncate it, or pass position_ids."
        )


def _look_up(embed: nnx.Embed, ids: jax.Array) -> jax.Array:
    """Rows of a table in at least float32. As in the kernel, an id outside it gives NaN."""
    if type(embed) is not nnx.Embed:
        return widen(all_gathered(embed)(ids))
    # Widened first, so that the gradients of repeated ids add up in float32.
    table = widen(all_gather(embed.embedding[...]))
    like_ids = jax.typeof(ids).sharding
    return table.at[ids].get(
        mode="fill",
        wrap_negative_indices=False,
        out_sharding=like_ids if any(like_ids.spec) else None,
    )


def _zero_padding(x: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask[..., None].astype(bool), x, 0)
