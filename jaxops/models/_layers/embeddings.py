"""From token ids to the first hidden states."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._layers.dropout import DropoutMode
from jaxops.models._layers.norm import LayerNorm
from jaxops.models._layers.projections import gathered, project, whole
from jaxops.models._layers.sequence import on_slices, split_rows, whole_rows
from jaxops.models._layers.settings import Settings
from jaxops.models._layers.texts import absolute_positions
from jaxops.ops._numerics import widen
from jaxops.ops.embed_layer_norm import embed_layer_norm


class Embeddings(nnx.Module):
    position_embeddings: nnx.Embed | None = None
    token_type_embeddings: nnx.Embed | None = None
    embed_proj: nnx.Linear | None = None

    def __init__(self, settings: Settings[DebertaConfig], rngs: nnx.Rngs) -> None:
        config, width = settings.config, settings.config.embedding_width
        self.settings = settings
        self.word_embeddings = settings.embed(config.vocab_size, width, rngs)
        if config.pad_token_id is not None:
            table = self.word_embeddings.embedding
            table.set_value(table[...].at[config.pad_token_id].set(0))
        if config.position_biased_input:
            self.position_embeddings = settings.embed(config.max_position_embeddings, width, rngs)
        if config.type_vocab_size:
            self.token_type_embeddings = settings.embed(config.type_vocab_size, width, rngs)
        if width != config.hidden_size:
            self.embed_proj = settings.linear(width, config.hidden_size, rngs, use_bias=False)
        self.LayerNorm = LayerNorm(config.hidden_size, settings)
        self.dropout = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)

    def __call__(
        self,
        tokens: jax.Array,
        mask: jax.Array | None,
        type_ids: jax.Array | None,
        position_ids: jax.Array | None,
        mode: DropoutMode,
    ) -> jax.Array:
        """`tokens` holds ids `[B, S]`, or word vectors `[B, S, E]`."""
        if self.token_type_embeddings is None:
            type_ids = None
        if self.position_embeddings is None:
            position_ids = None
        elif position_ids is None:
            position_ids = self._default_positions(tokens.shape[1], mask)
        tables = (self.word_embeddings, self.position_embeddings, self.token_type_embeddings)
        are_plain = all(table is None or type(table) is nnx.Embed for table in tables)
        fits_kernel = are_plain and tokens.ndim == 2 and self.embed_proj is None
        embed = self._in_one_kernel if fits_kernel else self._step_by_step
        axis = self.settings.sequence_axis
        if fits_kernel and axis is not None:
            if position_ids is not None:
                position_ids = jnp.broadcast_to(position_ids, tokens.shape)
            embed = partial(on_slices, axis, Embeddings._in_one_kernel, self)
        embedded = embed(tokens, mask, type_ids, position_ids)
        return mode.apply(self.dropout, split_rows(axis, embedded))

    def _default_positions(self, length: int, mask: jax.Array | None) -> jax.Array:
        limit = self.settings.config.max_position_embeddings
        if mask is None:
            _check_text_length(length, limit)
            return jnp.arange(length)[None]
        positions = absolute_positions(whole_rows(self.settings.sequence_axis, mask), limit)
        # A traced mask cannot be checked. There a position past the table gives NaN.
        if length > limit and not isinstance(positions, jax.core.Tracer):
            _check_text_length(int(positions.max(initial=0)) + 1, limit)
        return positions

    def _in_one_kernel(
        self,
        ids: jax.Array,
        mask: jax.Array | None,
        type_ids: jax.Array | None,
        position_ids: jax.Array | None,
    ) -> jax.Array:
        settings, norm = self.settings, self.LayerNorm
        types, positions = self.token_type_embeddings, self.position_embeddings
        return embed_layer_norm(
            ids,
            self.word_embeddings.embedding[...],
            settings.readable(norm.scale[...]),
            settings.readable(norm.bias[...]),
            type_ids=type_ids,
            type_table=None if types is None else types.embedding[...],
            position_ids=position_ids,
            position_table=None if positions is None else positions.embedding[...],
            mask=mask,
            eps=settings.config.layer_norm_eps,
            dtype=settings.dtype,
            implementation=settings.implementation,
        )

    def _step_by_step(
        self,
        tokens: jax.Array,
        mask: jax.Array | None,
        type_ids: jax.Array | None,
        position_ids: jax.Array | None,
    ) -> jax.Array:
        total = widen(tokens) if tokens.ndim == 3 else _look_up(self.word_embeddings, tokens)
        if self.position_embeddings is not None and position_ids is not None:
            total += _look_up(self.position_embeddings, position_ids)
        if self.token_type_embeddings is not None:
            type_ids = jnp.zeros((1, 1), jnp.int32) if type_ids is None else type_ids
            total += _look_up(self.token_type_embeddings, type_ids)
        if mask is not None:  # Before the arithmetic too, so that a NaN reaches no gradient.
            total = _zero_padding(total, mask)
        if self.embed_proj is not None:
            total = project(self.embed_proj, total.astype(self.settings.dtype))
        hidden = self.LayerNorm(total)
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
        return widen(gathered(embed)(ids))
    # Widened first, so that the gradients of repeated ids add up in float32.
    table = widen(whole(embed.embedding[...]))
    like_ids = jax.typeof(ids).sharding
    return table.at[ids].get(
        mode="fill",
        wrap_negative_indices=False,
        out_sharding=like_ids if any(like_ids.spec) else None,
    )


def _zero_padding(x: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask[..., None].astype(bool), x, 0)
