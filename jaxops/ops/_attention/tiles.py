"""Cuts an axis of an array into tiles of one size, and joins them again."""

from typing import TypeVar

import jax
import jax.numpy as jnp

_Size = TypeVar("_Size", int, jax.Array)


def ceil_div(size: _Size, step: int) -> _Size:
    return (size + step - 1) // step


def pad(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    """Adds zeros along an axis. A negative number removes entries."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (before, after, 0)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)


def resize(x: jax.Array, axis: int, size: int) -> jax.Array:
    return pad(x, axis, 0, size - x.shape[axis])


def split(x: jax.Array, axis: int, count: int, size: int) -> jax.Array:
    """Makes two axes `[count, size]` of one, with zeros after its last entry."""
    return resize(x, axis, count * size).reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])


def join(x: jax.Array, axis: int, length: int) -> jax.Array:
    """The inverse of `split`."""
    return resize(jax.lax.collapse(x, axis, axis + 2), axis, length)


def skew(matrices: jax.Array, width: int) -> jax.Array:
    """Moves row `a` right by `a` places, in rows of `width` that are otherwise zero."""
    *batch, rows, _ = matrices.shape
    flat = resize(matrices, -1, width + 1).reshape(*batch, rows * (width + 1))
    return resize(flat, -1, rows * width).reshape(*batch, rows, width)


def unskew(matrices: jax.Array, width: int) -> jax.Array:
    """Takes `width` entries of row `a`, from place `a` on."""
    *batch, rows, places = matrices.shape
    flat = resize(jax.lax.collapse(matrices, -2), -1, rows * (places + 1))
    return flat.reshape(*batch, rows, places + 1)[..., :width]
