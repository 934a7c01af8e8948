"""DeBERTa's map from the distance between a query and a key to a row of the position tables."""

import bisect
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

# Stands for an unbounded distance, and leaves room in an int32 to add a position to it.
FAR = 2**30
_LONGEST_REACH = 2**22


@dataclass(frozen=True)
class Buckets:
    span: int
    max_position: int | None
    log_buckets: bool

    def slots(self, longest: int) -> np.ndarray:
        """The slots of the distances `-reach..reach`.

        The table reaches `longest`, or the distance where slots stop changing if that comes first.
        """
        if longest == FAR and self.saturation > _LONGEST_REACH:
            raise ValueError(
                f"With span {self.span} and max_position {self.max_position}, slots still change "
                f"past a distance of {_LONGEST_REACH}. Lower max_position, or use an even span."
            )
        return _slot_table(self, min(longest, self.saturation))

    def starts(self, longest: int) -> np.ndarray:
        """Slot `s` holds the distances in `range(starts[s], starts[s + 1])`."""
        slots = self.slots(longest)
        index = np.searchsorted(slots, np.arange(2 * self.span + 1))
        inner = index - len(slots) // 2
        return np.select([index == 0, index == len(slots)], [-FAR, FAR], inner).astype(np.int32)

    @functools.cached_property
    def saturation(self) -> int:
        """The least distance from which on neither side's slot changes."""
        sides = np.array([-1, 1])
        last = self.slot(sides * FAR)
        return bisect.bisect_left(
            range(FAR), True, key=lambda size: np.array_equal(self.slot(sides * size), last)
        )

    def slot(self, distance: np.ndarray) -> np.ndarray:
        return np.clip(self._bucket(distance) + self.span, 0, 2 * self.span - 1).astype(np.int32)

    def _bucket(self, distance: np.ndarray) -> np.ndarray:
        linear, size = self.span // 2, np.abs(distance)
        if not self.log_buckets:
            return distance
        if linear == 0:
            return np.zeros_like(distance)
        # In float64 and in this order: float32 puts some distances into the next bucket.
        growth = ((self.max_position or 2 * self.span) - 1) / linear
        ratio = np.log(np.maximum(size, linear) / linear) / np.log(growth)
        logarithmic = np.sign(distance) * (linear + np.ceil(ratio * (linear - 1)))
        return np.where(size <= linear, distance, logarithmic)


@functools.lru_cache(maxsize=32)
def _slot_table(buckets: Buckets, reach: int) -> np.ndarray:
    return buckets.slot(np.arange(-reach, reach + 1))


def longest_distance(queries: int, keys: int) -> int:
    """A bound on the distances in a matrix, whose sizes may be symbolic."""
    return FAR if any(map(jax.export.is_symbolic_dim, (queries, keys))) else max(queries, keys)


def look_up(slots: np.ndarray, distance: jax.Array) -> jax.Array:
    reach = len(slots) // 2
    return (
        jnp.asarray(slots)
        .at[jnp.clip(distance, -reach, reach) + reach]
        .get(mode="promise_in_bounds")
    )
