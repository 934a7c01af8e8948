"""Dropout on each text's vector, in calls that ask for it."""

from typing import Any

import jax
from flax import nnx

from jaxops.text.modules.module import Context, Folder, Module


class Dropout(Module):
    def __init__(self, folder: Folder, width: int) -> None:
        super().__init__(folder, width)
        rate = folder.config(followed=["dropout"]).get("dropout", 0.2)
        self.dropout = nnx.Dropout(rate, deterministic=True)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return context.mode.apply(self.dropout, x)

    def config(self) -> dict[str, Any]:
        return {"dropout": self.dropout.rate}
