"""From a vector for each token to one for each text."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._layers import pooling
from jaxops._layers.batch import Batch
from jaxops._layers.selection import Pick
from jaxops.text.modules.module import TOKENS, Context, Folder, Module


def _mean_over_root(hidden: jax.Array, batch: Batch) -> jax.Array:
    return pooling.mean(hidden, batch) * jnp.sqrt(batch.lengths)[..., None]


def _weighted_mean(hidden: jax.Array, batch: Batch) -> jax.Array:
    weights = 1.0 + batch.positions
    divisors = pooling.total(weights[..., None], batch)
    return pooling.total(hidden, batch, weights) / jnp.maximum(divisors, 1)


# Each mode's function, and the flag that stands for it in older files. Flags apply in this order.
_MODES: dict[str, tuple[Callable[[jax.Array, Batch], jax.Array], str]] = {
    "cls": (pooling.first, "pooling_mode_cls_token"),
    "max": (pooling.largest, "pooling_mode_max_tokens"),
    "mean": (pooling.mean, "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": (_mean_over_root, "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": (_weighted_mean, "pooling_mode_weightedmean_tokens"),
    "lasttoken": (pooling.last, "pooling_mode_lasttoken"),
}


class Pooling(Module):
    """The results of several modes lie side by side."""

    takes = TOKENS

    def __init__(self, folder: Folder, width: int) -> None:
        fields = folder.config(
            followed=("pooling_mode", "include_prompt", *(flag for _, flag in _MODES.values())),
            harmless=("embedding_dimension", "word_embedding_dimension"),
        )
        flagged = [mode for mode, (_, flag) in _MODES.items() if fields.get(flag)]
        modes = fields.get("pooling_mode") or flagged or "mean"
        self.modes = tuple(modes) if isinstance(modes, list) else (modes,)
        if unknown := [mode for mode in self.modes if mode not in [*_MODES]]:
            raise ValueError(f"pooling_mode {unknown[0]!r} is not one of {[*_MODES]}.")
        self.includes_prompt = bool(fields.get("include_prompt", True))
        self.width = width * len(self.modes)

    @property
    def pick(self) -> Pick | None:
        is_one_token = self.includes_prompt and self.modes in (("cls",), ("lasttoken",))
        return _MODES[self.modes[0]][0] if is_one_token else None

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        batch = context.batch
        if not self.includes_prompt and context.prompt_lengths is not None:
            batch = batch.without_first(context.prompt_lengths)
        pooled = [_MODES[mode][0](x, batch).astype(jnp.float32) for mode in self.modes]
        return jnp.where(batch.lengths[..., None] > 0, jnp.concatenate(pooled, -1), 0)

    def config(self) -> dict[str, Any]:
        return {
            "embedding_dimension": self.width // len(self.modes),
            "pooling_mode": self.modes if self.modes[1:] else self.modes[0],
            "include_prompt": self.includes_prompt,
        }
