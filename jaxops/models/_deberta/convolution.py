"""The convolution of the embeddings that v2-xlarge adds to its first layer's output."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers.activations import activate
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.norm import LayerNorm
from jaxops._layers.projections import add_bias, project
from jaxops._layers.sequence import across_tokens
from jaxops._layers.settings import Settings
from jaxops.models._deberta.config import DebertaConfig


class Convolution(nnx.Module):
    def __init__(self, settings: Settings[DebertaConfig], rngs: nnx.Rngs) -> None:
        config = settings.config
        self.settings = settings
        self.conv = WindowProjection(settings, rngs)
        self.dropout = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)
        self.LayerNorm = LayerNorm(config.hidden_size, settings)

    def __call__(
        self, embedded: jax.Array, skip: jax.Array, mask: jax.Array | None, mode: DropoutMode
    ) -> jax.Array:
        config = self.settings.config
        cut = partial(_windows, size=config.conv_kernel_size)
        windows_of = partial(across_tokens, cut, stays_split=True)
        windows = windows_of(embedded)
        if mask is not None:
            same_text = windows_of(mask) == mask[:, :, None]
            windows = jnp.where(same_text[..., None], windows, 0)
        convolved = mode.apply(self.dropout, project(self.conv, windows))
        return self.LayerNorm.of_sum(activate(config.conv_act, convolved), skip)


class WindowProjection(nnx.Module):
    """The parameters of an `nnx.Conv`, applied to windows that the caller has cut and masked."""

    def __init__(self, settings: Settings[DebertaConfig], rngs: nnx.Rngs) -> None:
        config, dtype = settings.config, settings.param_dtype
        self.groups = config.conv_groups
        shape = (config.conv_kernel_size, config.hidden_size // self.groups, config.hidden_size)
        self.kernel = nnx.Param(settings.initializer(rngs.params(), shape, dtype))
        self.bias = nnx.Param(jnp.zeros(config.hidden_size, dtype))

    def __call__(self, windows: jax.Array) -> jax.Array:
        taps, width, _ = self.kernel.shape
        kernel = self.kernel[...].astype(windows.dtype).reshape(taps, width, self.groups, width)
        windows = windows.reshape(*windows.shape[:-1], self.groups, width)
        projected = jax.lax.collapse(jnp.einsum("bstgi,tigo->bsgo", windows, kernel), 2)
        return add_bias(projected, self.bias[...])


def _windows(x: jax.Array, size: int) -> jax.Array:
    """`[B, S, ...]` to `[B, S, size, ...]`: each token's neighbours, and zeros past the ends."""
    padded = jnp.pad(x, [(0, 0), (size // 2, size // 2)] + [(0, 0)] * (x.ndim - 2))
    return jnp.stack([padded[:, tap : tap + x.shape[1]] for tap in range(size)], axis=2)
