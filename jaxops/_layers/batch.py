"""Rows of tokens, and where in them each text lies."""

import dataclasses
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._layers.sequence import across_tokens
from jaxops.core.arguments import is_count, read_array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """R rows of S tokens, with up to N texts in each. Under `jit`, only what is read is computed.

    An array that is the same in every row may have just one.

    Attributes:
        ids: `[R, S]`, or word vectors `[R, S, E]`.
        type_ids: `[R, S]`. None stands for zeros.
        segments: `[R, S]`, attention's mask: 0 for padding, and else the number of the token's
            text. None if each row is one text.
        key_segments: `segments`, but 0 for tokens that none attends to. None if those are padding.
        position_ids: a caller's own, which a model takes instead of what it would derive.
        positions: `[R, S]`, how many tokens of its own text precede each. Padding has 0.
        first_columns: `[R, S]`, where each token's text begins. Padding has its own column.
        last_columns: likewise, where it has its last token.
        text_indices: `[R, S]`, which of the N texts each token belongs to, or N for none.
        starts: `[R, N]`, the column of each text's first token.
        stops: `[R, N]`, the column after its last.
        lengths: `[R, N]`, its tokens. A text that the row lacks has 0.
        overflows: `[R]`, whether the row has a text that is not among the N. None if none can.
        is_end_to_end: whether texts are known to follow each other in order, from column 0.
        encoded: the encoder's last hidden state, `[R, S, E]`, if the engine has computed that.
    """

    ids: jax.Array
    type_ids: jax.Array | None
    segments: jax.Array | None
    key_segments: jax.Array | None = None
    position_ids: jax.Array | None = None
    positions: jax.Array
    first_columns: jax.Array
    last_columns: jax.Array
    text_indices: jax.Array
    starts: jax.Array
    stops: jax.Array
    lengths: jax.Array
    overflows: jax.Array | None = None
    is_end_to_end: bool = dataclasses.field(default=False, metadata={"static": True})
    encoded: jax.Array | None = None

    @classmethod
    def end_to_end(
        cls,
        ids: jax.Array,
        type_ids: jax.Array | None,
        segments: jax.Array,
        positions: jax.Array,
        offsets: jax.Array,
    ) -> Self:
        """From int32 arrays that the host has made, and that are not checked.

        Texts are numbered from 1, and padding is zeros at the end of a row. Text n lies in
        `offsets[n]:offsets[n + 1]`, of `[R, N + 1]`.
        """
        layout = across_tokens(_layout_of_offsets, segments, positions, offsets)
        return cls(ids=ids, type_ids=type_ids, segments=segments, is_end_to_end=True, **layout)

    @classmethod
    def from_mask(
        cls,
        ids: ArrayLike | None,
        mask: ArrayLike | None,
        type_ids: ArrayLike | None = None,
        max_texts: int | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
    ) -> Self:
        """From a model's arguments, checked. Padding and a text's tokens may lie anywhere.

        The N texts are those numbered 1 to `max_texts`, or by default just the leftmost.
        """
        tokens = _read_tokens(ids, inputs_embeds)
        rows, length = shape = tokens.shape[:2]
        segments = read_mask("attention_mask", mask, shape)
        types = None if type_ids is None else _read_ids("token_type_ids", type_ids, shape)
        own = None
        if position_ids is not None:
            own = _read_ids("position_ids", position_ids, shape, (1, length), (length,))
        if max_texts is not None:
            if not is_count(max_texts):
                raise ValueError(
                    f"max_texts must be a static integer of at least 1, but got {max_texts!r}."
                )
            check_text_count(mask, max_texts)
        if segments is None:
            layout = _layout_of_whole_rows(rows, length, max_texts or 1)
        else:
            layout = _layout_of_mask(segments, max_texts)
        return cls(ids=tokens, type_ids=types, segments=segments, position_ids=own, **layout)

    @property
    def columns_in_text(self) -> jax.Array:
        """Like `positions`, but whatever lies between a text's tokens counts too."""
        return self.positions if self.is_end_to_end else _columns(self.ids) - self.first_columns

    def without_first(self, counts: jax.Array) -> Self:
        """For pooling alone: each text's first `counts`, `[R, N]`, tokens are made padding."""

        def kept(indices: jax.Array, positions: jax.Array, counts: jax.Array) -> Any:
            is_kept = positions >= jnp.take_along_axis(counts, indices, axis=1, mode="clip")
            is_kept &= indices < counts.shape[1]
            starts, *_ = _spans(jnp.where(is_kept, indices, counts.shape[1]), counts.shape[1])
            return jnp.where(is_kept, indices + 1, 0), starts

        counts = jnp.broadcast_to(counts, self.lengths.shape)
        segments, starts = across_tokens(kept, self.text_indices, self.positions, counts)
        lengths = jnp.maximum(self.lengths - counts, 0)
        return dataclasses.replace(self, segments=segments, starts=starts, lengths=lengths)

    def attending_to_first(self, counts: jax.Array) -> Self:
        """Only each text's first `counts`, `[R, N]`, tokens are keys. All still get results."""
        pick = partial(jnp.take_along_axis, axis=1, mode="clip")
        is_key = self.positions < across_tokens(pick, counts, self.text_indices)
        segments = jnp.int32(1 if self.segments is None else self.segments)
        return dataclasses.replace(self, key_segments=jnp.where(is_key, segments, 0))

    def of_present_texts(self, results: jax.Array) -> jax.Array:
        """`[R, N, E]`, with zeros for texts that a row lacks, and NaN in a row that overflows."""
        results = jnp.where(self.lengths[..., None] > 0, results, 0)
        if self.overflows is None:
            return results
        return jnp.where(self.overflows[:, None, None], jnp.nan, results)


def read_mask(subject: str, mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    """The mask as the kernels take it, in bool or int32."""
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.shape != shape:
        raise ValueError(
            f"{subject} must have shape [B, S] = {shape}, but got {mask.shape}. "
            "Pass the tokenizer's attention_mask as it is."
        )
    if not jnp.isdtype(mask.dtype, ("bool", "integral")):
        raise TypeError(
            f"{subject} must be bool or integer, but got {mask.dtype}. "
            "It is not added to the scores: 0 is padding, and 1, 2, ... number the texts."
        )
    return mask if mask.dtype == bool else mask.astype(jnp.int32)


def check_text_count(mask: ArrayLike | None, max_texts: int | None) -> None:
    """Refuses a row that overflows, unless the mask is traced."""
    if mask is None or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(mask)):
        return
    with jax.ensure_compile_time_eval():
        mask = jnp.asarray(mask)
        if mask.dtype == bool or not across_tokens(partial(_overflows, max_texts), mask).any():
            return
        highest = int(mask.max())
    if max_texts is None:
        raise ValueError(
            "attention_mask packs several texts into a row, so there is no one result for that "
            f"row. Pass max_texts={highest} to get one for each text."
        )
    raise ValueError(
        f"max_texts is {max_texts}, but attention_mask numbers texts up to {highest}. "
        "Number them from 1, and pass the highest number as max_texts."
    )


def _read_tokens(ids: ArrayLike | None, vectors: ArrayLike | None) -> jax.Array:
    if ids is not None and vectors is None:
        tokens = _read_ids("input_ids", ids)
        if tokens.ndim != 2:
            raise ValueError(f"input_ids must have shape [B, S], but got {tokens.shape}.")
        return tokens
    if vectors is not None and ids is None:
        return jnp.asarray(vectors)
    raise ValueError("Pass exactly one of input_ids and inputs_embeds.")


def _read_ids(name: str, ids: ArrayLike, *shapes: tuple[int, ...]) -> jax.Array:
    """Integers in one of `shapes`, if there are any."""
    given = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    array = jnp.asarray(read_array(name, given))
    if not jnp.isdtype(array.dtype, "integral"):
        raise TypeError(f"{name} must be integers, but got {array.dtype}.")
    if shapes and array.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, but got {array.shape}."
        )
    return array.astype(jnp.int32)


def _layout_of_offsets(
    segments: jax.Array, positions: jax.Array, offsets: jax.Array
) -> dict[str, Any]:
    starts, stops, columns = offsets[:, :-1], offsets[:, 1:], _columns(segments)
    stop_of_own = jnp.take_along_axis(offsets, segments, axis=1, mode="clip")
    return {
        "positions": positions,
        "first_columns": columns - positions,
        "last_columns": jnp.where(segments != 0, stop_of_own - 1, columns),
        "text_indices": jnp.where(segments != 0, segments - 1, starts.shape[1]),
        "starts": starts,
        "stops": stops,
        "lengths": stops - starts,
    }


def _layout_of_whole_rows(rows: int, length: int, count: int) -> dict[str, Any]:
    zeros = jnp.zeros((1, length), jnp.int32)
    lengths = jnp.zeros((rows, count), jnp.int32).at[:, 0].set(length)
    return {
        "positions": _columns(zeros),
        "first_columns": zeros,
        "last_columns": zeros + (length - 1),
        "text_indices": jnp.zeros((rows, length), jnp.int32),
        "starts": jnp.zeros_like(lengths),
        "stops": lengths,
        "lengths": lengths,
    }


@jax.jit(static_argnums=1)
def _layout_of_mask(mask: jax.Array, max_texts: int | None) -> dict[str, Any]:
    def layout(mask: jax.Array) -> dict[str, Any]:
        is_real, columns, count = mask != 0, _columns(mask), max_texts or 1
        indices = _text_indices(max_texts, mask)
        starts, stops, lengths = _spans(indices, count)
        if mask.dtype == bool:
            positions = jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1
            first, last = starts[:, :1], stops[:, :1] - 1
        else:
            positions, first, last = jax.vmap(_places_in_texts)(mask)
        return {
            "positions": jnp.where(is_real, positions, 0),
            "first_columns": jnp.where(is_real, first, columns),
            "last_columns": jnp.where(is_real, last, columns),
            "text_indices": indices,
            "starts": starts,
            "stops": stops,
            "lengths": lengths,
            "overflows": None if mask.dtype == bool else _overflows(max_texts, mask),
        }

    return across_tokens(layout, mask)


def _text_indices(max_texts: int | None, mask: jax.Array) -> jax.Array:
    numbers = mask.astype(jnp.int32)
    if max_texts is not None or mask.dtype == bool:
        count = max_texts or 1
        return jnp.where((numbers > 0) & (numbers <= count), numbers - 1, count)
    is_leftmost = _columns(mask) == _spans(jnp.int32(numbers == 0), 1)[0]
    leftmost = jnp.where(is_leftmost, numbers, 0).sum(1, jnp.int32, keepdims=True)
    return jnp.int32((numbers == 0) | (numbers != leftmost))


def _overflows(max_texts: int | None, mask: jax.Array) -> jax.Array:
    return ((mask != 0) & (_text_indices(max_texts, mask) == (max_texts or 1))).any(1)


def _spans(indices: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The starts, stops and lengths of `count` texts, from each token's text."""
    columns, length = jnp.broadcast_to(_columns(indices), indices.shape), indices.shape[1]
    if count == 1:  # Reductions fuse with their neighbours, and scatters do not.
        where: dict[str, Any] = {"axis": 1, "keepdims": True, "where": indices == 0}
        return (
            columns.min(initial=np.iinfo(np.int32).max, **where),
            (columns + 1).max(initial=0, **where),
            jnp.ones_like(columns).sum(dtype=jnp.int32, **where),
        )

    def in_row(indices: jax.Array, columns: jax.Array) -> Any:
        zeros = jnp.zeros(count, jnp.int32)
        return (
            (zeros + length).at[indices].min(columns, mode="drop"),
            zeros.at[indices].max(columns + 1, mode="drop"),
            zeros.at[indices].add(1, mode="drop"),
        )

    return jax.vmap(in_row)(indices, columns)


def _places_in_texts(row: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's position, and the first and last column of its text, however it is numbered."""
    # Sorted, each text is one run of places, with its tokens still in order.
    places = jnp.arange(row.shape[0], dtype=jnp.int32)
    numbers, columns = jax.lax.sort((row, places), num_keys=1, is_stable=True)
    run_starts = jax.lax.cummax(jnp.where(numbers != jnp.roll(numbers, 1), places, 0))
    ends_run = numbers != jnp.roll(numbers, -1)
    run_ends = jax.lax.cummin(jnp.where(ends_run, places, row.shape[0] - 1), reverse=True)

    def unsorted(values: jax.Array) -> jax.Array:
        return jnp.zeros_like(values).at[columns].set(values, unique_indices=True)

    return unsorted(places - run_starts), unsorted(columns[run_starts]), unsorted(columns[run_ends])


def _columns(rows: jax.Array) -> jax.Array:
    return jnp.arange(rows.shape[1], dtype=jnp.int32)[None]
