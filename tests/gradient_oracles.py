"""Each float op's backward pass, derived by hand and computed in NumPy float64.

Each function takes the cotangents of the op's results, in order, and then the op's arguments. It
returns the gradients by argument name.
"""

import numpy as np
import oracles
from oracles import as_float64, embedding_sum, gelu_slope, slot_matrix, sum_of_terms


def _sum_of_rows(array):
    return array.sum(tuple(range(array.ndim - 1)))


def _layer_norm(d_out, z, gamma, eps):
    """The gradients of z, and of the norm's weights by name."""
    centred = z - z.mean(-1, keepdims=True)
    deviation = np.sqrt((centred**2).mean(-1, keepdims=True) + eps)
    normal = centred / deviation
    d_normal = d_out * as_float64(gamma)
    along_normal = (d_normal * normal).mean(-1, keepdims=True)
    d_z = (d_normal - d_normal.mean(-1, keepdims=True) - normal * along_normal) / deviation
    return d_z, {"gamma": _sum_of_rows(d_out * normal), "beta": _sum_of_rows(d_out)}


def disentangled_attention(cotangents, *, c2c, c2p, p2c, factor, **positions):
    queries, keys = c2c.shape[-2:]
    slots = slot_matrix(queries, keys, **positions)
    d_total = float(np.float32(factor)) * cotangents[0]
    d_c2p, d_p2c = np.zeros(c2p.shape), np.zeros(p2c.shape)
    np.add.at(d_c2p, (..., np.arange(queries)[:, None], slots), d_total)
    np.add.at(d_p2c, (..., np.arange(keys)[None, :], slots), d_total)
    total = sum_of_terms(c2c, c2p, p2c, slots)
    return {"c2c": d_total, "c2p": d_c2p, "p2c": d_p2c, "factor": (cotangents[0] * total).sum()}


def embed_layer_norm(
    cotangents,
    *,
    token_ids,
    word_table,
    gamma,
    type_ids=None,
    type_table=None,
    position_table=None,
    position_ids=None,
    mask=None,
    eps=1e-12,
    **_,
):
    z = embedding_sum(token_ids, word_table, type_ids, type_table, position_ids, position_table)
    counts = ~np.isnan(z).any(-1) & (True if mask is None else mask != 0)
    d_z, gradients = _layer_norm(cotangents[0][counts], z[counts], gamma, eps)
    in_order = np.arange(token_ids.shape[-1])
    lookups = {
        "word_table": (word_table, token_ids),
        "type_table": (type_table, 0 if type_ids is None else type_ids),
        "position_table": (position_table, in_order if position_ids is None else position_ids),
    }
    for name, (table, ids) in lookups.items():
        if table is not None:
            gradients[name] = np.zeros(table.shape)
            np.add.at(gradients[name], np.broadcast_to(ids, counts.shape)[counts], d_z)
    return gradients


def bert_emb_layer_norm(
    cotangents,
    *,
    token_id,
    segment_id,
    gamma,
    word_embeddings,
    token_type_embeddings,
    position_embeddings,
    eps=1e-12,
    **_,
):
    gradients = embed_layer_norm(
        [cotangents[0][..., 0, 0]],
        token_ids=token_id,
        word_table=word_embeddings,
        gamma=gamma,
        type_ids=segment_id,
        type_table=token_type_embeddings,
        position_table=position_embeddings,
        position_ids=np.arange(len(token_id))[:, None],
        eps=eps,
    )
    return {
        "gamma": gradients["gamma"],
        "beta": gradients["beta"],
        "word_embeddings": gradients["word_table"],
        "token_type_embeddings": gradients["type_table"],
        "position_embeddings": gradients["position_table"],
    }


def skip_layer_norm(cotangents, *, x, skip, gamma, bias=None, eps=1e-12, return_sum=False, **_):
    z = as_float64(x) + as_float64(skip) + (0.0 if bias is None else as_float64(bias))
    d_z, gradients = _layer_norm(cotangents[0], z, gamma, eps)
    if return_sum:
        d_z = d_z + cotangents[1]
    return gradients | {"x": d_z, "skip": d_z, "bias": _sum_of_rows(d_z)}


def rms_norm(cotangents, *, x, gamma, skip=None, eps=1e-6, return_sum=False):
    z = as_float64(x) + (0.0 if skip is None else as_float64(skip))
    rms = np.sqrt((z**2).mean(-1, keepdims=True) + eps)
    d_normal = cotangents[0] * as_float64(gamma)
    d_z = d_normal / rms - z * (d_normal * z).mean(-1, keepdims=True) / rms**3
    if return_sum:
        d_z = d_z + cotangents[1]
    return {"x": d_z, "skip": d_z, "gamma": _sum_of_rows(cotangents[0] * z / rms)}


def max_sim(cotangents, *, queries, documents, use_wgmma=True, **masks):
    queries, documents = as_float64(queries), as_float64(documents)
    d_queries, d_documents = np.zeros_like(queries), np.zeros_like(documents)
    for a, i, n, j in oracles.real_pairs(queries, documents, **masks):
        winners = j[(queries[a, i] @ documents[n, j].T).argmax(1)]
        d_queries[a, i] += cotangents[0][a, n] * documents[n, winners]
        np.add.at(d_documents[n], winners, cotangents[0][a, n] * queries[a, i])
    return {"queries": d_queries, "documents": d_documents}


def rotary(cotangents, *, x, positions, frequencies):
    first, second = np.split(oracles.rotary(x, positions, frequencies), 2, -1)
    d_first, d_second = np.split(cotangents[0], 2, -1)
    d_angles = d_second * first - d_first * second
    return {
        "x": oracles.rotary(cotangents[0], positions, -as_float64(frequencies)),
        "frequencies": _sum_of_rows(d_angles * as_float64(positions)[..., None, None]),
    }


def dense_gelu(cotangents, *, x, kernel, bias):
    x, kernel = as_float64(x), as_float64(kernel)
    gradients = bias_gelu(cotangents, x=x @ kernel, bias=bias)
    rows = tuple(range(x.ndim - 1))
    return {
        "x": gradients["x"] @ kernel.T,
        "kernel": np.tensordot(x, gradients["x"], (rows, rows)),
        "bias": gradients["bias"],
    }


def feed_forward(cotangents, *, x, up, bias, down):
    first = dense_gelu([cotangents[0] @ as_float64(down).T], x=x, kernel=up, bias=bias)
    rows = tuple(range(x.ndim - 1))
    d_down = np.tensordot(oracles.dense_gelu(x, up, bias), cotangents[0], (rows, rows))
    return {"x": first["x"], "up": first["kernel"], "bias": first["bias"], "down": d_down}


def bias_gelu(cotangents, *, x, bias=None):
    z = as_float64(x) + (0.0 if bias is None else as_float64(bias))
    d_z = cotangents[0] * gelu_slope(z)
    return {"x": d_z, "bias": _sum_of_rows(d_z)}


def attention_update(cotangents, *, lse, go, update_type=0, **_):
    logs = np.stack([as_float64(part) for part in lse])
    is_empty = np.isinf(logs)
    values = np.where(is_empty[..., None], 0.0, np.stack([as_float64(part) for part in go]))
    logs = np.where(is_empty, np.finfo(np.float64).min, logs)
    weights = np.exp(logs - logs.max(0))
    weights = np.where(is_empty, 0.0, weights / weights.sum(0))
    output = (weights[..., None] * values).sum(0)
    d_merged_lse = cotangents[1] if update_type else 0.0
    d_lse = weights * ((cotangents[0] * (values - output)).sum(-1) + d_merged_lse)
    d_go = weights[..., None] * cotangents[0]
    return {
        "lse": d_lse if isinstance(lse, np.ndarray) else list(d_lse),
        "go": d_go if isinstance(go, np.ndarray) else list(d_go),
    }
