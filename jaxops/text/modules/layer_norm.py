"""A LayerNorm of each text's vector."""

from typing import Any

import jax
from flax import nnx

from jaxops.ops._numerics import layer_norm
from jaxops.text.modules.module import Context, Folder, Module

_EPS = 1e-5  # PyTorch's, which the module has no field to change.


class LayerNorm(Module):
    def __init__(self, folder: Folder, width: int) -> None:
        super().__init__(folder, width)
        folder.config(fixed={"dimension": [width]})
        stored = folder.parameters(dict.fromkeys(("norm.weight", "norm.bias"), (width,)))
        self.scale, self.bias = stored["norm.weight"], stored["norm.bias"]

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return layer_norm(x, self.scale[...], self.bias[...], _EPS)

    def config(self) -> dict[str, Any]:
        return {"dimension": self.width}

    def tensors(self) -> dict[str, nnx.Param]:
        return {"norm.weight": self.scale, "norm.bias": self.bias}
