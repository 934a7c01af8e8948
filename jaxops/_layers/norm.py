"""LayerNorm and RMSNorm, with the parameters of Flax's and the arithmetic of the ops."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.projections import all_gather, is_fusable_in, project, project_before_bias
from jaxops._layers.settings import Settings
from jaxops.ops._gemm.ending import dense_skip_layer_norm
from jaxops.ops._gemm.operands import Scaled
from jaxops.ops._gemm.rms_endings import dense_deferred_norm, dense_sandwich_norm
from jaxops.ops._numerics import layer_norm, widen
from jaxops.ops.rms_norm import rms_norm
from jaxops.ops.skip_layer_norm import skip_layer_norm


class LayerNorm(nnx.Module):
    bias: nnx.Param | None = None

    def __init__(self, width: int, settings: Settings[Any], *, use_bias: bool = True) -> None:
        self.settings = settings
        self.scale = nnx.Param(jnp.ones(width, settings.param_dtype))
        if use_bias:
            self.bias = nnx.Param(jnp.zeros(width, settings.param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        scale, bias = map(all_gather, self.weights())
        normalised = layer_norm(widen(x), scale, bias, self.settings.config.layer_norm_eps)
        return normalised.astype(self.settings.dtype)

    def of_sum(
        self, x: jax.Array, skip: jax.Array, x_bias: jax.Array | None = None, **options: Any
    ) -> Any:
        """The norm of `x + skip + x_bias`, in one kernel. `options` are `skip_layer_norm`'s."""
        return skip_layer_norm(x, skip, **self._arguments(x_bias), **options)

    def of_projection(self, projection: Any, x: jax.Array, skip: jax.Array, **options: Any) -> Any:
        """The norm of `projection(x) + skip`. A fusable projection may join the norm's kernel."""
        if not is_fusable_in(projection, x.dtype):
            projected, bias = project_before_bias(projection, x)
            return self.of_sum(projected, skip, bias, **options)
        kernel = all_gather(projection.kernel[...]).astype(x.dtype)
        bias = None if projection.bias is None else projection.bias[...]
        return dense_skip_layer_norm(x, kernel, skip, **self._arguments(bias), **options)

    def _arguments(self, x_bias: jax.Array | None) -> dict[str, Any]:
        gamma, beta = self.weights()
        return {
            "gamma": gamma,
            "beta": beta,
            "bias": None if x_bias is None else self.settings.readable(x_bias),
            "eps": self.settings.config.layer_norm_eps,
            "implementation": self.settings.implementation,
        }

    def weights(self) -> tuple[jax.Array, jax.Array]:
        """The scale and the bias, as the ops take them."""
        scale = self.settings.readable(self.scale[...])
        bias = jnp.zeros_like(scale) if self.bias is None else self.bias[...]
        return scale, self.settings.readable(bias)


class RMSNorm(nnx.Module):
    """It has `LayerNorm`'s methods, so that the pre-norm block takes either."""

    def __init__(self, width: int, settings: Settings[Any]) -> None:
        self.settings = settings
        self.scale = nnx.Param(jnp.ones(width, settings.param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        normalised: jax.Array = self.of_sum(x, None)
        return normalised

    def of_sum(self, x: jax.Array, skip: jax.Array | None, **options: Any) -> Any:
        """The norm of `x + skip`, in one kernel. `options` are `rms_norm`'s."""
        return rms_norm(x, self.gamma(), skip=skip, **self._options, **options)

    def of_projection(self, projection: Any, x: jax.Array, skip: jax.Array, **options: Any) -> Any:
        return self.of_sum(project(projection, x), skip, **options)

    def deferred(
        self, x: jax.Array, kernel: jax.Array, skip: jax.Array
    ) -> tuple[Scaled, jax.Array]:
        """The norm of `x @ kernel + skip`, which the next GEMM is to complete, and that sum."""
        return dense_deferred_norm(x, kernel, skip, self.gamma(), **self._options)

    def of_normed(
        self, x: jax.Array, kernel: jax.Array, inner: "RMSNorm", skip: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The norm of `inner(x @ kernel) + skip`, and that sum."""
        return dense_sandwich_norm(x, kernel, inner.gamma(), skip, self.gamma(), **self._options)

    def gamma(self) -> jax.Array:
        return self.settings.readable(self.scale[...])

    @property
    def _options(self) -> dict[str, Any]:
        eps = float(self.settings.config.layer_norm_eps)
        return {"eps": eps, "implementation": self.settings.implementation}


class OffsetRMSNorm(RMSNorm):
    """Gemma's, which multiplies by `1 + scale`."""

    ready_gamma: nnx.Cache | None = None

    def __init__(self, width: int, settings: Settings[Any]) -> None:
        self.settings = settings
        self.scale = nnx.Param(jnp.zeros(width, settings.param_dtype))

    def gamma(self) -> jax.Array:
        return 1 + widen(self.scale[...]) if self.ready_gamma is None else self.ready_gamma[...]

    def freeze(self) -> None:
        """Each sum would otherwise be a kernel of its own, in every call."""
        self.ready_gamma = nnx.data(nnx.Cache(1 + widen(self.scale[...])))


Norm = LayerNorm | RMSNorm
