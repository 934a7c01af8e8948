"""The table of cosines and sines by which queries and keys turn."""

import jax
import jax.numpy as jnp

from jaxops._checkpoint.rope import Rope
from jaxops._layers.batch import Batch
from jaxops.ops._gemm.rotary import rotation_of


def rotation(batch: Batch, rope: Rope) -> jax.Array:
    """A `Pattern`'s. Each text starts at 0, since float32 has exact angles only near there."""
    positions = batch.columns_in_text if batch.position_ids is None else batch.position_ids
    table = rope.scale * rotation_of(positions, jnp.asarray(rope.frequencies, jnp.float32))
    if (limit := rope.longest_text) is not None:
        _check_length(positions, limit)
        table = jnp.where(positions[..., None] < limit, table, jnp.nan)
    return jnp.broadcast_to(table, (*batch.ids.shape[:2], table.shape[-1]))


def _check_length(positions: jax.Array, limit: int) -> None:
    """Traced positions cannot be checked. There a text that is too long gives NaN."""
    if not isinstance(positions, jax.core.Tracer) and (last := positions.max(initial=0)) >= limit:
        raise ValueError(
            f"This model has positions for {limit} tokens, past which its rope_type would make "
            f"a text depend on the others in its batch, but got a text of {last + 1}. Truncate it."
        )
