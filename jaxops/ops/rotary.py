"""Rotary position embeddings."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops._numerics import turn_halves

# Angles are counted in ticks. Twice an int32 of them wraps around at exactly one turn.
_TICKS_IN_A_TURN = 2.0**31
# The ticks in a radian, 2^31 / 2pi, as a sum of numbers with 12 significant bits each.
_TICKS_IN_A_RADIAN = [
    digits * 2.0 ** (29 - 12 * place)
    for place, digits in enumerate([0xA2F, 0x983, 0x6E4, 0xE44, 0x152], start=1)
]


def _exact_angles(positions: jax.Array, frequencies: jax.Array) -> jax.Array:
    """`positions * frequencies` in float32, less its whole turns.

    The plain product would be off by up to 0.004 at position 100,000. Here each frequency becomes a
    whole number of ticks, which integers multiply exactly, and a remainder too small to lose much.
    """
    high = jax.lax.stop_gradient(jax.lax.reduce_precision(frequencies, 8, 11))
    # Both factors of each term have 12 bits, so float32 holds it exactly.
    terms = jnp.stack([a * b for a in (high, frequencies - high) for b in _TICKS_IN_A_RADIAN])
    terms -= jnp.round(terms / _TICKS_IN_A_TURN) * _TICKS_IN_A_TURN
    whole = jnp.round(terms)
    ticks, remainder = whole.astype(jnp.int32).sum(0, jnp.int32), (terms - whole).sum(0)
    within_a_turn = (2 * _outer(positions, ticks)).astype(jnp.float32) / 2
    return (within_a_turn + _outer(positions, remainder)) * (2 * np.pi / _TICKS_IN_A_TURN)


def _outer(positions: jax.Array, vector: jax.Array) -> jax.Array:
    column = positions.astype(vector.dtype)[..., None]
    return column * jax.lax.expand_dims(vector, range(positions.ndim))


def _definition(
    *, x: jax.Array, positions: jax.Array, frequencies: jax.Array
) -> dict[str, jax.Array]:
    if jnp.float64 in (x.dtype, frequencies.dtype):
        x, angles = x.astype(jnp.float64), _outer(positions, frequencies.astype(jnp.float64))
    else:
        angles = _exact_angles(positions, frequencies)
    return {"out": turn_halves(x, jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :])}


_op = Op("rotary", _definition)


@_op.public
def rotary(
    x: ArrayLike,
    positions: ArrayLike,
    frequencies: ArrayLike,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Turns channel `i` of each head with channel `i + D/2`, by an angle that grows with position.

        a = positions * frequencies
        (x1, x2) -> (x1 cos a - x2 sin a, x2 cos a + x1 sin a)

    The angles are as precise at a large position as at a small one. Gradients flow to `x` and to
    the frequencies.

    Args:
        x: float `[..., S, H, D]`, with an even D.
        positions: integer `[..., S]`.
        frequencies: float32 `[D / 2]`, usually `base ** (-arange(0, D, 2) / D)`.
        implementation: "cuda", "xla" or None. All run the same plain JAX, but "cuda" needs a GPU.

    Returns:
        An array like `x`.
    """
    results = _op(x=x, positions=positions, frequencies=frequencies, implementation=implementation)
    return results["out"]
