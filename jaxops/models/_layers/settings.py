"""What every part of a model is built with."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops.core.arguments import check_implementation
from jaxops.core.call import Implementation
from jaxops.core.spec import FLOAT_DTYPES
from jaxops.models._deberta.config import DebertaConfig


@dataclasses.dataclass(frozen=True)
class Settings:
    config: DebertaConfig
    dtype: jnp.dtype
    param_dtype: jnp.dtype
    implementation: Implementation
    sequence_axis: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.config, DebertaConfig):
            raise TypeError(
                f"config must be a jaxops.models.DebertaConfig, but got {type(self.config)}. "
                "Make one with DebertaConfig(**fields_of_config_json)."
            )
        for name, dtype in (("dtype", self.dtype), ("param_dtype", self.param_dtype)):
            if dtype.name not in FLOAT_DTYPES:
                raise TypeError(f"{name} must be float32, bfloat16 or float16, but got {dtype}.")
        check_implementation("implementation", self.implementation)

    @property
    def initializer(self) -> nnx.Initializer:
        return nnx.initializers.normal(self.config.initializer_range)

    def linear(self, inputs: int, outputs: int, rngs: nnx.Rngs, **options: Any) -> nnx.Linear:
        return nnx.Linear(
            inputs,
            outputs,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=self.initializer,
            rngs=rngs,
            **options,
        )

    def embed(self, rows: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
        return nnx.Embed(
            rows,
            width,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            embedding_init=self.initializer,
            rngs=rngs,
        )

    def readable(self, vector: jax.Array) -> jax.Array:
        """A scale or bias in a dtype that the ops take, which it nearly always has already."""
        return vector if vector.dtype == self.dtype else vector.astype(jnp.float32)
