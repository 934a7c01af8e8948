"""Changes the number of words in a model's tables."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._checkpoint.restore import parameters_of


def resize_tables(model: Any, size: int, rngs: nnx.Rngs) -> None:
    """The table of words, and a masked LM's decoder and bias, in place."""
    added, names = max(size - model.config.vocab_size, 0), model._checkpoint_class
    modules: dict[Any, Any] = dict(nnx.iter_modules(model))

    def new_rows(width: int) -> jax.Array:
        rows: jax.Array = model.settings.initializer(rngs.params(), (added, width), jnp.float32)
        return rows

    for path, parameter in parameters_of(model).items():
        if path[-len(names.words) :] == names.words:
            _resize(parameter, new_rows(parameter.shape[1]), size)
            modules[path[:-1]].num_embeddings = size
        elif path == (*names.decoder, "kernel"):
            _resize(parameter, new_rows(parameter.shape[0]).T, size, axis=1)
            modules[path[:-1]].out_features = size
        elif path == names.decoder_bias:
            _resize(parameter, jnp.zeros(added), size)


def _resize(parameter: nnx.Param, new: jax.Array, length: int, axis: int = 0) -> None:
    """Joined on the host, which works however the parameter is sharded."""
    old = parameter[...]
    resized = np.concatenate([np.asarray(old), np.asarray(new, old.dtype)], axis).take(
        range(length), axis
    )
    parameter.set_value(jax.device_put(resized, old.sharding if old.committed else None))
