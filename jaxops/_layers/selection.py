"""Which tokens' results are read. After the last layer's attention, the others need no work."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxops._layers.batch import Batch
from jaxops._layers.sequence import across_tokens

# A pooling that reads one token of each text, such as `pooling.first`.
Pick = Callable[[jax.Array, Batch], jax.Array]


class Selection:
    """All tokens."""

    def take(self, x: jax.Array) -> jax.Array:
        """The selected ones of `[R, S, E]`."""
        return x

    def put_back(self, taken: jax.Array) -> jax.Array:
        """`[R, S, E]` again, in which only the selected tokens mean anything."""
        return taken


ALL_TOKENS = Selection()


@dataclasses.dataclass(frozen=True)
class OneOfEachText(Selection):
    pick: Pick
    batch: Batch

    def take(self, x: jax.Array) -> jax.Array:
        return self.pick(x, self.batch)

    def put_back(self, taken: jax.Array) -> jax.Array:
        """Each token gets its text's vector. Unlike a scatter, that fuses with the pooling."""
        spread = partial(jnp.take_along_axis, axis=1, mode="clip")
        return across_tokens(spread, taken, self.batch.text_indices[..., None])
