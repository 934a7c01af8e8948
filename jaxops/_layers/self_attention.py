"""Self-attention with three projections, whose weights a copy for inference keeps side by side."""

from typing import Any, ClassVar, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.attention import WithWeights, attend
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.pattern import Pattern
from jaxops._layers.projections import add_bias, all_gather, is_fusable_in, join, project
from jaxops._layers.settings import Settings
from jaxops.ops._gemm.rotary import rotate

M = TypeVar("M", bound=nnx.Module)


class SelfAttention(nnx.Module):
    """From the hidden states to the context. The output projection is the block's.

    Queries and keys turn if the pattern has a `rotation`.
    """

    projection_names: ClassVar[tuple[str, ...]] = ("query", "key", "value")
    has_biases: ClassVar[bool] = True
    joined: nnx.Dict | None = None

    def __init__(self, settings: Settings[Any], rngs: nnx.Rngs) -> None:
        self.settings = settings
        self._build_projections(rngs)
        self.dropout = nnx.Dropout(settings.config.attention_probs_dropout_prob, rngs=rngs)

    def _build_projections(self, rngs: nnx.Rngs) -> None:
        width = self.settings.config.hidden_size
        self.query, self.key, self.value = (
            self.settings.linear(width, width, rngs, use_bias=self.has_biases) for _ in range(3)
        )

    def __call__(self, hidden: jax.Array, pattern: Pattern, mode: DropoutMode) -> WithWeights:
        dtype = hidden.dtype
        if weights := self.joined_weights(dtype) or join(*self.projections(), dtype=dtype):
            qkv = add_bias(hidden @ weights[0], weights[1])
        else:
            qkv = jnp.concatenate([project(each, hidden) for each in self.projections()], axis=2)
        return self.of_projected(qkv, pattern, mode)

    def of_projected(self, qkv: jax.Array, pattern: Pattern, mode: DropoutMode) -> WithWeights:
        """From q, k and v side by side, `[B, S, 3 * hidden_size]`."""
        config = self.settings.config
        qkv = qkv.reshape(*qkv.shape[:2], 3, config.num_attention_heads, config.head_dim)
        if pattern.rotation is not None:
            qkv = rotate(qkv, pattern.rotation)
        return attend(qkv, pattern, self.dropout, mode, self.settings)

    def projections(self) -> list[Any]:
        """Those of q, k and v, each with its own weights."""
        found = [getattr(self, name) for name in self.projection_names]
        if self.joined is None:
            return found
        for index, projection in enumerate(found):
            if _has_moved(projection):
                found[index] = projection = nnx.clone(projection)
                part = jnp.split(all_gather(self.joined["kernel"][...]), 3, axis=-1)[index]
                # XLA would fuse the slice with its GEMM, and then add the bias in another pass.
                projection.kernel = nnx.Param(jax.lax.optimization_barrier(part))
        return found

    def joined_weights(self, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array] | None:
        """The joined kernel and bias, unless a user has since changed a projection."""
        found = (getattr(self, name) for name in self.projection_names)
        if self.joined is None or not all(
            is_fusable_in(each, dtype) and _has_moved(each) for each in found
        ):
            return None
        return all_gather(self.joined["kernel"][...]), all_gather(self.joined["bias"][...])

    def join(self) -> None:
        """Moves the three projections' kernels into one, if they can be. Biases are copied."""
        if self.joined_weights(self.settings.dtype):
            return
        self.separate()
        if weights := join(*self.projections(), dtype=self.settings.dtype):
            for name in self.projection_names:
                emptied = nnx.clone(getattr(self, name))  # Another layer may share the original.
                emptied.kernel = _Moved()
                setattr(self, name, emptied)
            self.joined = nnx.Dict(kernel=nnx.Param(weights[0]), bias=nnx.Cache(weights[1]))

    def separate(self) -> None:
        """Undoes `join`."""
        if self.joined is not None:
            for name, projection in zip(self.projection_names, self.projections(), strict=True):
                setattr(self, name, projection)
            del self.joined


def separated(model: M) -> M:
    """The model with the parameter tree that it was built with. It shares what it can."""
    model = nnx.clone(model)
    for _, module in list(nnx.iter_modules(model)):
        if isinstance(module, SelfAttention):
            module.separate()
    return model


class _Moved(nnx.Module):
    """Stands where a projection's kernel was."""

    def __getitem__(self, _: Any) -> NoReturn:
        raise ValueError(
            "A copy from for_inference() keeps the kernels of the query, key and value together, "
            "in `joined`. Read or wrap this projection in the original, or replace it whole."
        )


def _has_moved(projection: Any) -> bool:
    return isinstance(getattr(projection, "kernel", None), _Moved)
