"""The `layer_stack` op in NumPy float64, and random arguments for it."""

import flash_oracle
import jax.numpy as jnp
import numpy as np
import oracles
from oracles import as_float64

_ACTIVATIONS = [
    lambda z: z,
    oracles.bias_gelu,
    lambda z: oracles.gated(z, 1, activation=1),  # GELU by tanh.
    lambda z: oracles.gated(z, 1, activation=2),  # SiLU.
    lambda z: np.maximum(z, 0),
]


def _placed(ids, ends, key_counts):
    """Each token's position, its segment, and its segment as a key."""
    placed = np.zeros((3, *ids.shape), int)
    for row, text in np.ndindex(ends.shape):
        start, stop = ends[row, text - 1] if text else 0, ends[row, text]
        placed[0, row, start:stop] = range(stop - start)
        placed[1, row, start:stop] = text + 1
        placed[2, row, start:stop][: None if key_counts is None else key_counts[row, text]] = (
            text + 1
        )
    return placed


def layer_stack(ids, ends, H, Hk, D, gammas, eps, is_post_norm, norms_embeddings, **given):
    positions, segments, key_segments = _placed(ids, ends, given.get("key_counts"))
    gammas, betas = iter(gammas), iter(given.get("betas", ()))

    def norm(z):
        if "betas" in given:
            return oracles.layer_norm(z, next(gammas), next(betas), eps)
        return oracles.rms_norm(z, next(gammas), eps=eps)

    def project(x, *names):
        kernel = np.hstack([as_float64(given[name][layer]) for name in names if name in given])
        return x @ kernel + np.fromiter(biases, float, kernel.shape[1])

    def scaled(z, name, index):
        return oracles.rms_norm(z, given[name][index], eps=eps) if name in given else z

    def add_and_norm(result, sublayer):
        total = stream + scaled(result, "output_gammas", sublayer)
        normed = norm(total)
        return normed, normed if is_post_norm else total

    x, is_real = np.zeros((*ids.shape, given["word_table"].shape[1])), segments != 0
    x[is_real] = as_float64(given["word_table"])[ids[is_real]] * given.get("word_scale", 1)
    if "type_table" in given:
        x[is_real] += as_float64(given["type_table"])[given.get("type_ids", 0 * ids)[is_real]]
    if "position_table" in given:
        rows = given.get("first_position", 0) + positions[is_real]
        x[is_real] += as_float64(given["position_table"])[rows]
    normed = norm(x)
    stream = normed if norms_embeddings else x
    for layer in range(len(given["query"])):
        biases = iter(given["biases"][layer] if "biases" in given else np.zeros(2**17))
        is_local = given.get("local_layers", 0) >> layer & 1
        heads = project(normed, "query", "key", "value").reshape(*x.shape[:2], -1, D)
        q, k, v = np.split(heads, [H, H + Hk], 2)
        q, k = scaled(q, "head_gammas", 2 * layer), scaled(k, "head_gammas", 2 * layer + 1)
        if "rotation" in given:
            table = given[
                "local_rotation" if is_local and "local_rotation" in given else "rotation"
            ]
            q, k = oracles.turned(q, table[positions]), oracles.turned(k, table[positions])
        context = flash_oracle.Attention(
            *(q, k, v),
            mask=(segments, key_segments),
            window=given["window"] if is_local else None,
            **{name: given.get(name) for name in ("is_causal", "distance_bias", "scale")},
        ).out
        result = project(context.reshape(*x.shape[:2], -1), "output")
        normed, stream = add_and_norm(result, 2 * layer)
        wide, activate = project(normed, "first", "second"), _ACTIVATIONS[given["activation"]]
        gates, values = np.split(wide, 2, -1) if given["is_gated"] else (wide, 1)
        normed, stream = add_and_norm(project(activate(gates) * values, "down"), 2 * layer + 1)
    return normed


def arguments(shape, heads, inner, dtype, *features, layers=2, **attributes):
    """For a result of `shape` and heads `(H, Hk, D)`. `features` name optional inputs and flags."""
    rng, (rows, length, width), (H, Hk, D) = np.random.default_rng(0), shape, heads

    def normal(*shape, mean=0, deviation=0.3):
        return mean + deviation * rng.standard_normal(shape, np.float32)

    def kernels(depth, columns):
        return list(normal(layers, depth, columns, deviation=depth**-0.5).astype(jnp.dtype(dtype)))

    def rotation():
        angles = rng.uniform(0, 7, (length + 1, D // 2))
        return np.stack([np.cos(angles), np.sin(angles)], -1).reshape(-1, D).astype("f")

    def table(entries):
        return normal(entries, width, deviation=1).astype(jnp.dtype(dtype))

    flags = {name: name in features for name in ("is_post_norm", "norms_embeddings", "is_gated")}
    norms, qkv = 2 * layers + 1, (H + 2 * Hk) * D
    up = inner * (1 + flags["is_gated"])
    ends = np.full((rows, 1), length)
    if "packed" in features:  # Three texts, room for two more, and padding.
        ends = np.sort(rng.integers(1, length, (rows, 3)))[:, [0, 1, 2, 2, 2]]
    optional = {
        "type_ids": lambda: rng.integers(3, size=(rows, length), dtype=np.int32),
        "key_counts": lambda: np.int32(np.diff(ends, prepend=0) * 0.7 + 1),
        "type_table": lambda: table(3),
        "position_table": lambda: table(length + 2),
        "rotation": rotation,
        "local_rotation": rotation,
        "distance_bias": lambda: normal(H, 21, deviation=1),
        "key": lambda: kernels(width, Hk * D),
        "value": lambda: kernels(width, Hk * D),
        "second": lambda: kernels(width, inner),
        "biases": lambda: normal(layers, qkv + up + 2 * width),
        "betas": lambda: normal(norms, width),
        "output_gammas": lambda: normal(2 * layers, width, mean=1),
        "head_gammas": lambda: normal(2 * layers, D, mean=1),
        "is_causal": lambda: True,
    }
    return {
        "ids": rng.integers(50, size=(rows, length), dtype=np.int32),
        "ends": np.int32(ends),
        "word_table": table(50),
        "query": kernels(width, H * D if "key" in features else qkv),
        "output": kernels(H * D, width),
        "first": kernels(width, inner if "second" in features else up),
        "down": kernels(inner, width),
        "gammas": normal(norms, width, mean=1),
        **{name: draw() for name, draw in optional.items() if name in features},
        **{"H": H, "Hk": Hk, "D": D, "activation": 1, "scale": D**-0.5, "eps": 1e-5},
        **flags | attributes,
    }
