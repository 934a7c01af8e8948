"""Runs real sentences through the embeddings and first layer of a pretrained DeBERTa.

    pip install '.[models]'
    python examples/deberta_layer.py [FOLDER]

The layer runs twice: with flash attention, and with `output_attentions=True`, which builds the
scores with `disentangled_attention` and returns their softmax too. The same weights then go
through a layer in plain jax.numpy, to compare results and times.
"""

import argparse
import json
import re
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxops
from jaxops.models import DebertaConfig, DebertaLayer

MODEL = "cross-encoder/nli-deberta-v3-xsmall"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
LAYER = "encoder.layer.0."
LENGTH = 128
SENTENCES = [
    "A new store opened beside the new mall.",
    "The ferry leaves at dawn, unless the fog is too thick to see the harbour wall.",
    "Nobody had told the orchestra that the concert was cancelled.",
    "She planted tomatoes, beans and, against all advice, a fig tree.",
    "Attention depends on what two words say and on how far apart they are.",
    "It rained.",
    "The committee met for six hours and agreed only on the date of its next meeting.",
    "Bees find their way home by the angle of the sun.",
]

Weights = dict[str, jax.Array]


def with_jaxops(
    layer: DebertaLayer, weights: Weights, ids: jax.Array, mask: jax.Array, **options: bool
) -> Any:
    hidden = jaxops.embed_layer_norm(
        ids,
        weights["embeddings.word_embeddings.weight"],
        weights["embeddings.LayerNorm.weight"],
        weights["embeddings.LayerNorm.bias"],
        mask=mask,
        eps=layer.config.layer_norm_eps,
    )
    return layer(hidden, relative_table(layer.config, weights), mask, **options)


def with_plain_jax(
    config: DebertaConfig, weights: Weights, ids: jax.Array, mask: jax.Array
) -> jax.Array:
    norm = partial(layer_norm, config, weights)

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{LAYER}{name}.weight"].T + weights[f"{LAYER}{name}.bias"]

    def heads(name: str, x: jax.Array) -> jax.Array:
        x = dense(f"attention.self.{name}_proj", x)
        return x.reshape(*x.shape[:-1], config.num_attention_heads, config.head_dim)

    hidden = norm("embeddings.LayerNorm", weights["embeddings.word_embeddings.weight"][ids])
    table = relative_table(config, weights)

    q, k, v = (heads(name, hidden) for name in ("query", "key", "value"))
    i, j = np.ogrid[:LENGTH, :LENGTH]
    slot = slots(config, i - j)
    scores = (
        jnp.einsum("bqhd,bkhd->bhqk", q, k)
        + jnp.einsum("bqhd,shd->bhqs", q, heads("key", table))[..., i, slot]
        + jnp.einsum("bkhd,shd->bhks", k, heads("query", table))[..., j, slot]
    ).astype(jnp.float32) * (3 * config.head_dim) ** -0.5
    attention = jax.nn.softmax(scores, where=mask[:, None, None, :] != 0).astype(v.dtype)
    context = jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(*ids.shape, -1)

    attended = dense("attention.output.dense", context)
    hidden = norm(f"{LAYER}attention.output.LayerNorm", attended + hidden)
    expanded = jax.nn.gelu(dense("intermediate.dense", hidden), approximate=False)
    return norm(f"{LAYER}output.LayerNorm", dense("output.dense", expanded) + hidden)


def slots(config: DebertaConfig, distance: np.ndarray) -> np.ndarray:
    """Near distances have a row of the table each, and far ones share rows logarithmically."""
    near, size = config.span // 2, np.abs(distance)
    growth = np.log(np.maximum(size, near) / near) / np.log((config.max_position - 1) / near)
    bucket = np.sign(distance) * (np.minimum(size, near) + np.ceil(growth * (near - 1)))
    return np.clip(bucket + config.span, 0, 2 * config.span - 1).astype(np.int32)


def relative_table(config: DebertaConfig, weights: Weights) -> jax.Array:
    table = weights["encoder.rel_embeddings.weight"]
    return layer_norm(config, weights, "encoder.LayerNorm", table)


def layer_norm(config: DebertaConfig, weights: Weights, name: str, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    unit = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + config.layer_norm_eps)
    return (unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(x.dtype)


def find_files(folder: Path | None) -> list[Path]:
    if folder is None:
        return [Path(hf_hub_download(MODEL, name)) for name in FILES]
    if not folder.is_dir():
        raise SystemExit(f"{folder} is not a folder. Name one that holds {', '.join(FILES)}.")
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise SystemExit(f"{folder} is not a checkpoint folder: it lacks {', '.join(missing)}.")
    return [folder / name for name in FILES]


def read_config(file: Path) -> DebertaConfig:
    try:
        config = DebertaConfig(**json.loads(file.read_bytes()))
    except ValueError as error:
        raise SystemExit(f"{file}: {error}") from error
    # DebertaLayer takes any value of these. The short layer above does not.
    assumed = {
        "log_buckets": True,
        "position_terms": ("c2p", "p2c"),
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "type_vocab_size": 0,
        "hidden_act": "gelu",
    }
    differing = [name for name, value in assumed.items() if getattr(config, name) != value]
    if config.embedding_size not in (None, config.hidden_size):
        differing.append("embedding_size")
    if differing:
        raise SystemExit(
            f"This example needs the architecture of DeBERTa v3, "
            f"but {file} differs from it in {', '.join(differing)}."
        )
    return config


def read_weights(file: Path) -> Weights:
    # A checkpoint with a task head nests the encoder under "deberta.".
    tensors = {name.removeprefix("deberta."): tensor for name, tensor in load_file(file).items()}
    needed = ("embeddings.", "encoder.rel_embeddings.", "encoder.LayerNorm.", LAYER)
    return {
        name: jnp.asarray(tensor, jnp.float32)
        for name, tensor in tensors.items()
        if name.startswith(needed)
    }


def tokenize(file: Path) -> tuple[jax.Array, jax.Array]:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing more exact.
        raise SystemExit(f"{file} is truncated or damaged: {error}") from error
    # The file may ask for padding of its own.
    tokenizer.no_padding()
    encodings = tokenizer.encode_batch(SENTENCES)
    ids, mask = np.zeros((2, len(SENTENCES), LENGTH), np.int32)
    for row, encoding in enumerate(encodings):
        ids[row, : len(encoding.ids)] = encoding.ids
        mask[row, : len(encoding.ids)] = encoding.attention_mask
    return jnp.asarray(ids), jnp.asarray(mask)


def run(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The jitted function's result, and the milliseconds that a call takes."""
    # Flattened once, so that the time is not that of walking a pytree.
    leaves, tree = jax.tree.flatten(arguments)
    jitted = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
    result = jax.tree.map(lambda array: np.asarray(array, np.float32), jitted(*leaves))
    calls, seconds = timeit.Timer(lambda: jax.block_until_ready(jitted(*leaves))).autorange()
    return result, 1e3 * seconds / calls


def path_taken(function: Callable[..., Any], *arguments: Any) -> str:
    program = jax.jit(function).lower(*arguments).as_text()
    kernels = sorted(set(re.findall(r"custom_call @(jaxops_\w+)", program)))
    return f"cuda ({', '.join(kernels)})" if kernels else "xla (portable)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help=f"a checkpoint; by default {MODEL}")
    folder = parser.parse_args().folder
    config_file, weights_file, tokenizer_file = find_files(folder)
    config, exact_weights = read_config(config_file), read_weights(weights_file)
    ids, mask = tokenize(tokenizer_file)

    dtype = jnp.dtype(jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32)
    weights = {name: weight.astype(dtype) for name, weight in exact_weights.items()}
    layer = DebertaLayer.from_state_dict(
        config, weights, prefix=LAYER, dtype=dtype, param_dtype=dtype
    )
    print(f"model: {folder or MODEL}, embeddings and first layer")
    print(f"input: {len(SENTENCES)} sentences padded to {LENGTH} tokens, in {dtype}")
    print(f"device: {jax.devices()[0].device_kind}")

    with_weights = partial(with_jaxops, output_attentions=True)
    print(f"path: {path_taken(with_jaxops, layer, weights, ids, mask)}")
    print(f"path with weights: {path_taken(with_weights, layer, weights, ids, mask)}")

    plain_layer = partial(with_plain_jax, config)
    ours, our_time = run(with_jaxops, layer, weights, ids, mask)
    (unfused, attention), unfused_time = run(with_weights, layer, weights, ids, mask)
    plain, plain_time = run(plain_layer, weights, ids, mask)
    with jax.default_matmul_precision("highest"):
        exact = np.asarray(jax.jit(plain_layer)(exact_weights, ids, mask))

    def difference(result: np.ndarray) -> float:
        return np.abs(result - exact)[np.asarray(mask) != 0].max()

    print(f"largest difference from plain jax.numpy in float32: {difference(ours):.1e}")
    print(f"largest difference with weights: {difference(unfused):.1e}")
    if dtype != jnp.float32:
        print(f"  (plain jax.numpy in {dtype} differs from it by {difference(plain):.1e})")
    print(f"attention weights: {attention.shape}, of which the largest is {attention.max():.2f}")
    print(f"jaxops: {our_time:.3f} ms")
    print(f"jaxops with weights: {unfused_time:.3f} ms")
    print(f"plain jax.numpy: {plain_time:.3f} ms")


if __name__ == "__main__":
    main()
