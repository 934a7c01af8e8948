"""What every part of a model is built with."""

import contextlib
import dataclasses
from typing import Any, Generic, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxops._checkpoint.config import C, check_class
from jaxops.core import backend, forks
from jaxops.core.arguments import check_implementation
from jaxops.core.call import Implementation
from jaxops.core.spec import FLOAT_DTYPES
from jaxops.ops._gemm import fusion

Precision = Literal["fp8"] | None


@dataclasses.dataclass(frozen=True)
class Settings(Generic[C]):
    config: C
    dtype: jnp.dtype
    param_dtype: jnp.dtype
    implementation: Implementation
    sequence_axis: str | None = None
    precision: Precision = None

    @classmethod
    def read(
        cls,
        config_class: type[C],
        config: C,
        dtype: DTypeLike,
        param_dtype: DTypeLike,
        implementation: Implementation,
    ) -> Self:
        """From the arguments of a module that users make."""
        forks.check()
        check_class(config, config_class)
        check_implementation("implementation", implementation)
        dtypes = _read_dtype("dtype", dtype), _read_dtype("param_dtype", param_dtype)
        return cls(config, *dtypes, implementation)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that give an inner model or layer these settings."""
        names = "dtype", "param_dtype", "implementation"
        return {name: getattr(self, name) for name in names}

    @property
    def initializer(self) -> nnx.Initializer:
        return self.config._initializer(self.config.initializer_range)

    def check_precision(self, precision: Precision) -> None:
        """Off a GPU, or if asked for, the portable path stands in with the same roundings."""
        if precision not in (None, "fp8"):
            raise ValueError(f'precision must be None or "fp8", but got {precision!r}.')
        if precision is None or self.implementation == "xla" or jax.default_backend() != "gpu":
            return
        if not fusion.is_on_hopper():
            cause = backend.machine_obstacle() or f"this is an {jax.devices()[0].device_kind}."
            raise ValueError(
                f'precision="fp8" needs {fusion.HOPPER}, but {cause} '
                'implementation="xla" gives the same results, slowly.'
            )
        if self.dtype.itemsize != 2:
            raise ValueError(
                f'precision="fp8" needs a dtype of bfloat16 or float16, but it is {self.dtype}.'
            )

    def linear(self, inputs: int, outputs: int, rngs: nnx.Rngs, **options: Any) -> nnx.Linear:
        options = {"kernel_init": self.initializer} | options
        return nnx.Linear(
            inputs, outputs, dtype=self.dtype, param_dtype=self.param_dtype, rngs=rngs, **options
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

    def words(self, rngs: nnx.Rngs) -> nnx.Embed:
        """The table of words, whose row for padding starts as zeros."""
        config = self.config
        words = self.embed(config.vocab_size, config.embedding_width, rngs)
        if config.pad_token_id is not None:
            words.embedding.set_value(words.embedding[...].at[config.pad_token_id].set(0))
        return words

    def readable(self, vector: jax.Array) -> jax.Array:
        """A scale or bias in a dtype that the ops take, which it nearly always has already."""
        return vector if vector.dtype == self.dtype else vector.astype(jnp.float32)


def _read_dtype(name: str, given: DTypeLike | None) -> jnp.dtype:
    with contextlib.suppress(TypeError):
        # To NumPy, None and `float` mean float64, which JAX narrows unless it is told otherwise.
        dtype = jax.dtypes.canonicalize_dtype(jnp.float32 if given is None else given)
        if dtype.name in FLOAT_DTYPES:
            return dtype
    raise TypeError(f"{name} must be float32, bfloat16 or float16, but got {given!r}.")
