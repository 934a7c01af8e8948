"""Whether a call applies dropout, and with which keys."""

import dataclasses

import jax
from flax import nnx

from jaxops._checkpoint.restore import read_rngs


@dataclasses.dataclass(frozen=True)
class DropoutMode:
    """What one call says about dropout. None leaves the matter to each `nnx.Dropout`."""

    deterministic: bool | None
    rngs: nnx.Rngs | None

    def __post_init__(self) -> None:
        if self.rngs is not None:
            read_rngs(self.rngs)

    def drops(self, dropout: nnx.Dropout) -> bool:
        off = dropout.deterministic if self.deterministic is None else self.deterministic
        return dropout.rate > 0 and not off

    def apply(self, dropout: nnx.Dropout, x: jax.Array) -> jax.Array:
        if not self.drops(dropout):
            return x
        return dropout(x, deterministic=False, rngs=self.key(dropout))

    def key(self, dropout: nnx.Dropout) -> jax.Array:
        if self.rngs is not None:
            return self.rngs[dropout.rng_collection]()
        if dropout.rngs is None:
            raise ValueError(
                "Dropout is on, but has no keys. A copy from for_inference() cannot be trained: "
                "use the model that it came from."
            )
        return dropout.rngs()


NO_DROPOUT = DropoutMode(deterministic=True, rngs=None)
