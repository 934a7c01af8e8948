"""The mask that numbers a row's texts: 0 is padding, and 1, 2, ... are the texts."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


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


# Jitted, so that the comparison of all pairs of tokens is never held in memory.
@jax.jit(static_argnums=1)
def absolute_positions(mask: jax.Array, table_size: int) -> jax.Array:
    """Counts from each text's first token, and gives padding 0.

    A row that transformers could run, with one text and within the table, counts from its first
    column as it does there.
    """
    mask, length = mask.astype(jnp.int32), mask.shape[1]
    real = mask != 0
    restarts = (real & (mask != 1)).any(1, keepdims=True) | (length > table_size)
    first_token = (mask[:, :, None] == mask[:, None, :]).argmax(2)
    return jnp.where(real, jnp.arange(length)[None] - jnp.where(restarts, first_token, 0), 0)


@jax.jit
def counted_positions(mask: jax.Array) -> jax.Array:
    """How many tokens of its own text come before each. Padding gets 0."""
    index = jnp.arange(mask.shape[1])
    is_earlier = (mask[:, :, None] == mask[:, None, :]) & (index[None, :] < index[:, None])[None]
    return jnp.where(mask != 0, is_earlier.sum(2, jnp.int32), 0)


def membership(mask: jax.Array, count: int | None) -> jax.Array:
    """`[B, count, S]`: which tokens are those of texts 1 to `count`. None asks for the leftmost."""
    numbers = mask.astype(jnp.int32)[:, None, :]
    if count is not None:
        return numbers == jnp.arange(1, count + 1)[None, :, None]
    is_leftmost = (numbers != 0) & (jnp.cumsum(numbers != 0, axis=2) == 1)
    return (numbers == (numbers * is_leftmost).sum(2, keepdims=True)) & (numbers != 0)


def has_more_texts(mask: jax.Array, count: int) -> jax.Array:
    """Whether each row holds a text whose number is not from 1 to `count`."""
    numbers = mask.astype(jnp.int32)
    return ((numbers < 0) | (numbers > count)).any(1)


def check_text_count(mask: ArrayLike | None, count: int | None) -> None:
    if mask is None or count is None or isinstance(mask, jax.core.Tracer):
        return
    with jax.ensure_compile_time_eval():
        if has_more_texts(jnp.asarray(mask), count).any():
            raise ValueError(
                f"max_texts is {count}, but attention_mask numbers texts up to {jnp.max(mask)}. "
                "Number them from 1, and pass the highest number as max_texts."
            )
