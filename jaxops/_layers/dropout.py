"""Whether a call applies dropout, and with which keys."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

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

    @contextlib.contextmanager
    def in_effect(self) -> Iterator[None]:
        """For adapters, which stand in for projections and so are called with an array alone."""
        token = _in_effect.set(self)
        try:
            yield
        finally:
            _in_effect.reset(token)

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
_in_effect = contextvars.ContextVar[DropoutMode]("dropout_mode")


def mode_in_effect() -> DropoutMode:
    return _in_effect.get(DropoutMode(None, None))
