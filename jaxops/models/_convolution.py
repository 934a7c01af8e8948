"""The convolution of the embeddings that v2-xlarge adds to its first layer's output."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops.models._activations import activate
from jaxops.models._dropout import DropoutMode
from jaxops.models._norm import LayerNorm
from jaxops.models._projections import project
from jaxops.models._settings import Settings


class Convolution(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.settings = settings
        # Each token brings a window of its own, so the stride is a whole window.
        self.conv = nnx.Conv(
            config.hidden_size,
            config.hidden_size,
            kernel_size=config.conv_kernel_size,
            strides=config.conv_kernel_size,
            padding="VALID",
            feature_group_count=config.conv_groups,
            dtype=settings.dtype,
            param_dtype=settings.param_dtype,
            kernel_init=settings.initializer,
            rngs=rngs,
        )
        self.dropout = nnx.Dropout(config.hidden_dropout_prob, rngs=rngs)
        self.LayerNorm = LayerNorm(config.hidden_size, settings)

    def __call__(
        self, embedded: jax.Array, skip: jax.Array, mask: jax.Array | None, mode: DropoutMode
    ) -> jax.Array:
        config = self.settings.config
        windows = _windows(embedded, config.conv_kernel_size)
        if mask is not None:
            same_text = _windows(mask, config.conv_kernel_size) == mask[:, :, None]
            windows = jnp.where(same_text[..., None], windows, 0)
        convolved = mode.apply(self.dropout, project(self.conv, jax.lax.collapse(windows, 1, 3)))
        return self.LayerNorm.of_sum(activate(config.conv_act, convolved), skip)


def _windows(x: jax.Array, size: int) -> jax.Array:
    """`[B, S, ...]` to `[B, S, size, ...]`: each token's neighbours, and zeros past the ends."""
    padded = jnp.pad(x, [(0, 0), (size // 2, size // 2)] + [(0, 0)] * (x.ndim - 2))
    return jnp.stack([padded[:, tap : tap + x.shape[1]] for tap in range(size)], axis=2)
