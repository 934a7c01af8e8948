"""Random arguments for each op, by name. They are NumPy arrays, so making them compiles nothing."""

import jax.numpy as jnp
import numpy as np

FLOATS = ("float32", "float16", "bfloat16")
# The fused attention is left out, since it has checks of its own.
FLOAT_OPS = [
    "attention_update",
    "bert_emb_layer_norm",
    "bias_gelu",
    "disentangled_attention",
    "embed_layer_norm",
    "max_sim",
    "rms_norm",
    "rotary",
    "skip_layer_norm",
]
OPS = [*FLOAT_OPS, "skip_layer_norm_interleaved"]


def _random(rng, shape, dtype):
    if dtype == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def _gamma_and_beta(rng, width, dtype):
    return {
        "gamma": rng.uniform(0.5, 1.5, width).astype(jnp.dtype(dtype)),
        "beta": rng.uniform(-0.5, 0.5, width).astype(jnp.dtype(dtype)),
    }


def disentangled_attention(shape=(2, 9, 11), dtype="float32", *, span=4, **overrides):
    rng = np.random.default_rng(0)
    *batch, queries, keys = shape
    return {
        "c2c": _random(rng, shape, dtype),
        "c2p": _random(rng, (*batch, queries, 2 * span), dtype),
        "p2c": _random(rng, (*batch, keys, 2 * span), dtype),
        "span": span,
        "factor": 0.37,
    } | overrides


def bert_emb_layer_norm(shape=(7, 3, 32), *, vocabulary=100, spare_positions=2, **overrides):
    """`shape` is `[S, B, E]`. Each sequence's mask has a random length."""
    rng = np.random.default_rng(0)
    length, batch, width = shape
    lengths = rng.integers(0, length + 1, batch)
    return {
        "token_id": rng.integers(0, vocabulary, (length, batch), np.int32),
        "segment_id": rng.integers(0, 2, (length, batch), np.int32),
        "input_mask": (np.arange(length)[:, None] < lengths).astype(np.int32),
        "word_embeddings": _random(rng, (vocabulary, width), "float32"),
        "token_type_embeddings": _random(rng, (2, width), "float32"),
        "position_embeddings": _random(rng, (length + spare_positions, width), "float32"),
        **_gamma_and_beta(rng, width, "float32"),
    } | overrides


EMBEDDING_EXTRAS = ("type_table", "type_ids", "position_table", "position_ids", "mask")


def embed_layer_norm(
    shape=(3, 7, 32),
    table_dtype="float32",
    *,
    extras=EMBEDDING_EXTRAS,
    weight_dtype="float32",
    vocabulary=13,
    **overrides,
):
    """`shape` is the output's, and `extras` names the optional inputs to give."""
    rng = np.random.default_rng(0)
    tokens, width = shape[:-1], shape[-1]
    positions = tokens[-1] + 2
    optional = {
        "type_table": _random(rng, (3, width), table_dtype),
        "type_ids": rng.integers(0, 3, tokens, np.int32),
        "position_table": _random(rng, (positions, width), table_dtype),
        "position_ids": rng.integers(0, positions, tokens, np.int32),
        "mask": rng.integers(0, 4, tokens, np.int32),
    }
    return {
        "token_ids": rng.integers(0, vocabulary, tokens, np.int32),
        "word_table": _random(rng, (vocabulary, width), table_dtype),
        **_gamma_and_beta(rng, width, weight_dtype),
        **{name: optional[name] for name in extras},
    } | overrides


def skip_layer_norm(shape=(3, 7, 32), dtype="float32", *, weight_dtype="float32", **overrides):
    rng = np.random.default_rng(0)
    return {
        "x": _random(rng, shape, dtype),
        "skip": _random(rng, shape, dtype),
        "bias": _random(rng, shape[-1:], weight_dtype),
        **_gamma_and_beta(rng, shape[-1], weight_dtype),
    } | overrides


def rms_norm(shape=(3, 7, 32), dtype="float32", *, weight_dtype="float32", **overrides):
    arguments = skip_layer_norm(shape, dtype, weight_dtype=weight_dtype)
    return {name: arguments[name] for name in ("x", "gamma", "skip")} | overrides


def max_sim(sizes=(3, 7, 4, 9, 32), dtype="float32", **overrides):
    """`sizes` is `[A, Q, N, L, E]`. Every similarity is exact in float32, and so is every tie."""
    rng, shapes = np.random.default_rng(0), (sizes[:2], sizes[2:4])
    queries, documents = (rng.integers(-64, 65, (*shape, sizes[4])) / 64 for shape in shapes)
    return {
        "queries": queries.astype(jnp.dtype(dtype)),
        "documents": documents.astype(jnp.dtype(dtype)),
        "query_mask": rng.random(shapes[0]) < 0.8,
        "document_mask": rng.random(shapes[1]) < 0.8,
    } | overrides


def rotary(shape=(3, 7, 2, 32), dtype="float32", *, farthest=100, **overrides):
    rng = np.random.default_rng(0)
    return {
        "x": _random(rng, shape, dtype),
        "positions": rng.integers(-farthest, farthest, shape[:-2], np.int32, endpoint=True),
        "frequencies": np.geomspace(1, 1e-6, shape[-1] // 2, dtype=np.float32),
    } | overrides


def bias_gelu(shape=(3, 7, 32), dtype="float32", *, weight_dtype="float32", **overrides):
    rng = np.random.default_rng(0)
    return {
        "x": _random(rng, shape, dtype),
        "bias": _random(rng, shape[-1:], weight_dtype),
    } | overrides


def skip_layer_norm_interleaved(shape=(7, 64), *, weight_dtype="float32", **overrides):
    """`shape` is `[..., T, E]`, before interleaving. The scales select MTron."""
    rng = np.random.default_rng(0)
    *batch, tokens, width = shape
    return {
        "x": _random(rng, (*batch, width // 32, tokens, 32), "int8"),
        "skip": _random(rng, (*batch, width // 32, tokens, 32), "int8"),
        **_gamma_and_beta(rng, width, weight_dtype),
        "dq_scale_in": 0.02,
        "dq_scale_skip": 0.03,
        "q_scale": 40.0,
        "q_skip_scale": 24.0,
    } | overrides


def attention_update(
    shape=(3, 5, 16), dtype="float32", *, lse_dtype="float32", stacked=(), **overrides
):
    """`shape` is `[sp, ..., D]`. The inputs named in `stacked` are arrays, and the others lists."""
    rng = np.random.default_rng(0)
    parts = {"lse": _random(rng, shape[:-1], lse_dtype), "go": _random(rng, shape, dtype)}
    inputs = {name: array if name in stacked else list(array) for name, array in parts.items()}
    return inputs | {"update_type": 1} | overrides


def flash_disentangled_attention(shape=(2, 9, 11, 2, 32), dtype="bfloat16", *, span=4, **overrides):
    """`shape` is `[B, Q, K, H, D]`."""
    rng = np.random.default_rng(0)
    batch, queries, keys, *head = shape
    return {
        "q": _random(rng, (batch, queries, *head), dtype),
        "k": _random(rng, (batch, keys, *head), dtype),
        "v": _random(rng, (batch, keys, *head), dtype),
        "pos_q": _random(rng, (2 * span, *head), dtype),
        "pos_k": _random(rng, (2 * span, *head), dtype),
    } | overrides


def flash_attention(
    shape=(2, 9, 11, 2, 32),
    dtype="bfloat16",
    *,
    key_heads=None,
    reach=None,
    bias_dtype="float32",
    **overrides,
):
    """With a `reach`, there is a bias by distance."""
    arguments = flash_disentangled_attention(shape, dtype)
    del arguments["pos_q"], arguments["pos_k"]
    arguments |= {name: arguments[name][:, :, :key_heads] for name in "kv"}
    if reach is not None:
        rng = np.random.default_rng(3)
        arguments["distance_bias"] = _random(rng, (shape[3], 2 * reach + 1), bias_dtype)
    return arguments | overrides


def dense_gelu(rows, depth, width, dtype="bfloat16", bias_dtype="float32"):
    """Their product fits `dtype`, so that one kernel and two both round only once."""
    rng = np.random.default_rng(0)
    return {
        "x": rng.integers(-1, 2, (*rows, depth)).astype(jnp.dtype(dtype)),
        "kernel": (rng.integers(-1, 2, (depth, width)) / 8).astype(jnp.dtype(dtype)),
        "bias": rng.standard_normal(width).astype(jnp.dtype(bias_dtype)),
    }


def rotation(rows, head_dim):
    """The cosines and sines of random angles."""
    angles = np.random.default_rng(2).uniform(0, 7, (*rows, head_dim // 2))
    return np.float32(np.stack([np.cos(angles), np.sin(angles)], -1).reshape(*rows, head_dim))
