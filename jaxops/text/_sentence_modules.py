"""The modules of a sentence-transformers folder that follow its encoder, on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._checkpoint.source import CONFIG, Source, read_json
from jaxops._checkpoint.tensors import as_numpy
from jaxops._checkpoint.weights import PICKLE, SAFETENSORS, open_tensors
from jaxops._layers import pooling
from jaxops._layers.batch import Batch

_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": jax.nn.identity,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": functools.partial(jax.nn.gelu, approximate=False),
    "SiLU": jax.nn.silu,
    "Sigmoid": jax.nn.sigmoid,
}


class SentenceModel(nnx.Module):
    """Token types mark the prompt, since single texts have no other use for them."""

    def __init__(self, encoder: nnx.Module, pool: "Pooling", rest: list[Any]) -> None:
        self.encoder, self.pool, self.rest = encoder, pool, nnx.List(rest)

    def __call__(
        self, ids: jax.Array, mask: jax.Array, token_type_ids: jax.Array, max_texts: int
    ) -> jax.Array:
        batch = Batch.from_mask(ids, mask, max_texts=max_texts)
        prompts = pooling.total(jnp.float32(token_type_ids[..., None]), batch)[..., 0]
        vectors = self.pool(self.encoder._apply(batch), batch.without_first(jnp.int32(prompts)))
        return functools.reduce(lambda x, module: module(x), self.rest, vectors)


class Pooling(nnx.Module):
    def __init__(self, fields: dict[str, Any]) -> None:
        old = [mode for name, mode in _OLD_MODES.items() if fields.get(name)]
        modes = fields.get("pooling_mode") or old or "mean"
        self.modes = (modes,) if isinstance(modes, str) else tuple(modes)
        self.includes_prompt = bool(fields.get("include_prompt", True))
        for mode in self.modes:
            if mode not in _OLD_MODES.values():
                raise ValueError(f"pooling_mode {mode!r} is not one of {[*_OLD_MODES.values()]}.")

    def __call__(self, hidden: jax.Array, batch: Batch) -> jax.Array:
        def weighted_mean() -> jax.Array:
            weights = 1.0 + batch.positions
            sums = pooling.total(weights[..., None], batch)
            return pooling.total(hidden, batch, weights) / jnp.maximum(sums, 1)

        counts = batch.lengths[..., None]
        ways = {
            "cls": lambda: pooling.first(hidden, batch),
            "lasttoken": lambda: pooling.last(hidden, batch),
            "max": lambda: pooling.largest(hidden, batch),
            "mean": lambda: pooling.mean(hidden, batch),
            "mean_sqrt_len_tokens": lambda: pooling.mean(hidden, batch) * jnp.sqrt(counts),
            "weightedmean": weighted_mean,
        }
        pooled = jnp.concatenate([ways[mode]().astype(jnp.float32) for mode in self.modes], -1)
        return jnp.where(counts > 0, pooled, 0)


class Dense(nnx.Module):
    def __init__(self, source: Source, folder: str) -> None:
        fields = read_json(source.find(f"{folder}/{CONFIG}"))
        name = fields.get("activation_function") or "Tanh"
        self.activation = name.rpartition(".")[2]
        if self.activation not in _ACTIVATIONS:
            raise ValueError(f"The activation {name} of {folder} is not one of {[*_ACTIVATIONS]}.")
        for key in ("module_input_name", "module_output_name"):
            if fields.get(key) not in (None, "sentence_embedding"):
                raise ValueError(f"{folder} has the {key} {fields[key]!r}, which is not supported.")
        tensors = open_tensors(source.find(f"{folder}/{SAFETENSORS}", f"{folder}/{PICKLE}"))
        arrays = {name: as_numpy(tensor).astype(np.float32) for name, tensor in tensors.items()}
        if "linear.weight" not in arrays:
            raise ValueError(f"The weights of {folder} have no linear.weight, but {[*arrays]}.")
        outputs, inputs = arrays["linear.weight"].shape
        self.kernel = nnx.Param(jnp.asarray(arrays["linear.weight"].T))
        self.bias = nnx.Param(jnp.asarray(arrays.get("linear.bias", np.zeros(outputs, np.float32))))
        skip = arrays.get("residual.weight", np.eye(outputs, inputs, dtype=np.float32)).T
        self.skip = nnx.Param(jnp.asarray(skip)) if fields.get("use_residual") else None

    def __call__(self, x: jax.Array) -> jax.Array:
        matmul = functools.partial(jnp.matmul, x, precision="highest")
        out = _ACTIVATIONS[self.activation](matmul(self.kernel[...]) + self.bias[...][None, None])
        return out if self.skip is None else out + matmul(self.skip[...])


class Normalize(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
