"""Scales each vector to a length of 1."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops.text.modules.module import Context, Folder, Module

SMALLEST_NORM = 1e-12


class Normalize(Module):
    def __init__(self, folder: Folder, width: int) -> None:
        super().__init__(folder, width)
        names = ("module_input_name", "module_output_name")
        self._read_names(folder.config(is_optional=True, followed=names))

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        # The bound lies under the root, so that an absent text's zeros have a gradient.
        squares = jnp.square(x.astype(jnp.float32)).sum(-1, keepdims=True)
        return x * jax.lax.rsqrt(jnp.maximum(squares, SMALLEST_NORM**2))

    def config(self) -> dict[str, Any]:
        return self._names()
