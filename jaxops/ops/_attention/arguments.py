"""The arguments that all attention ops read alike. Errors begin with the op's `name`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.core.arguments import read_array
from jaxops.ops._attention import dropout

Mask = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None


def unless_zero(offset: ArrayLike) -> ArrayLike | None:
    """Without offsets, the host can tell which work the kernels may leave out."""
    return None if type(offset) is int and offset == 0 else offset


def mask_pair(name: str, mask: Mask) -> tuple[ArrayLike | None, ArrayLike | None]:
    if not isinstance(mask, tuple | list):
        return mask, mask
    if len(mask) != 2:
        raise ValueError(
            f"{name}: mask must be an array or a pair (query mask, key mask), "
            f"but got a {type(mask).__name__} of {len(mask)}."
        )
    return mask


def draw_seeds(
    name: str, q: ArrayLike, rate: float, key: ArrayLike | None, batch_shards: int = 1
) -> jax.Array | None:
    """Dropout's seeds for a batch of which `q` is one of `batch_shards` equal parts."""
    shape = read_array(f"{name}: q", q).shape
    # The op itself reports a traced rate, a missing key and a q of another rank.
    if isinstance(rate, jax.core.Tracer) or not rate or key is None or len(shape) != 4:
        return None
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    fix = "Make one with jax.random.key(seed)."
    if not is_typed and dtype != np.uint32:
        came = type(key).__name__ if dtype is None else f"dtype {dtype}"
        raise TypeError(f"{name}: dropout_key must be a PRNG key, but got {came}. {fix}")
    if np.ndim(key) != (0 if is_typed else 1):
        raise ValueError(
            f"{name}: dropout_key must be a single key, but got shape {np.shape(key)}. {fix}"
        )
    return dropout.draw_seeds(key, batch_shards * shape[0], shape[2])
