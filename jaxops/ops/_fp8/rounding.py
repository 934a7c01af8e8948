"""How values become e4m3, which has 4 significant bits, no infinity, and ends at 448."""

import jax
import jax.numpy as jnp

from jaxops.ops._numerics import widen

LARGEST = 448.0
# Rows that are all smaller than this count as having it, so that no scale is 0 or infinite.
_TINY = 2.0**-100


def saturated(x: jax.Array) -> jax.Array:
    return jnp.clip(widen(x), -LARGEST, LARGEST).astype(jnp.float8_e4m3fn)


def round_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row in e4m3 with its largest element at 448, and the scale that brings it back."""
    largest = jnp.abs(widen(x)).max(-1, initial=_TINY)
    # On a CPU, jax 0.10's maximum of a long row skips NaN.
    largest = jnp.where(jnp.isnan(x).any(-1), jnp.nan, largest)
    return saturated(widen(x) * (LARGEST / largest[..., None])), largest / LARGEST
