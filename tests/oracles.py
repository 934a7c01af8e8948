"""What each op computes, in NumPy float64, sharing no code with jaxops.

Each function takes the public op's arguments and returns its structure. Float results stay in
float64, whatever dtype the op would round them to.
"""

import math

import numpy as np


def as_float64(array):
    return np.asarray(array).astype(np.float64)


def quantize(values):
    return np.clip(np.rint(values), -128, 127).astype(np.int8)


def layer_norm(z, gamma, beta, eps):
    if z.size == 0:
        return z
    shifted = z - z[..., :1]
    centred = shifted - shifted.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    return as_float64(gamma) * centred / np.sqrt(variance + eps) + as_float64(beta)


def slot(distance, span, max_position=None, log_buckets=True):
    """The table column for `distance`, which is the query's position less the key's."""
    max_position = 2 * span if max_position is None else max_position
    middle = span // 2
    if not log_buckets or abs(distance) <= middle:
        bucket = distance
    elif span == 1:
        bucket = 0
    else:
        ratio = math.log(abs(distance) / middle) / math.log((max_position - 1) / middle)
        bucket = (1 if distance > 0 else -1) * (middle + math.ceil(ratio * (middle - 1)))
    return min(max(bucket + span, 0), 2 * span - 1)


def slot_matrix(queries, keys, span, max_position=None, log_buckets=True, shift=0):
    """`slot(shift + i - j)` for every query i and key j."""
    slots = [slot(shift + r, span, max_position, log_buckets) for r in range(-keys, queries)]
    return np.array(slots, np.int64)[np.arange(queries)[:, None] - np.arange(keys) + keys]


def sum_of_terms(c2c, c2p, p2c, slots):
    queries, keys = slots.shape
    return (
        as_float64(c2c)
        + as_float64(c2p)[..., np.arange(queries)[:, None], slots]
        + as_float64(p2c)[..., np.arange(keys)[None, :], slots]
    )


def disentangled_attention(c2c, c2p, p2c, *, span, factor, max_position=None, log_buckets=True):
    slots = slot_matrix(*np.shape(c2c)[-2:], span, max_position, log_buckets)
    scores = float(np.float32(factor)) * sum_of_terms(c2c, c2p, p2c, slots)
    # An int8 score is defined on the float32 product, which decides the ties.
    return quantize(scores.astype(np.float32)) if c2c.dtype == np.int8 else scores


def _look_up(table, ids):
    """The table's rows, and NaN for an id that is outside it."""
    ids = np.asarray(ids)
    rows = np.full((*ids.shape, table.shape[-1]), np.nan)
    valid = (ids >= 0) & (ids < len(table))
    rows[valid] = as_float64(table)[ids[valid]]
    return rows


def embedding_sum(token_ids, word_table, type_ids, type_table, position_ids, position_table):
    """The rows that the embedding ops normalise."""
    z = _look_up(word_table, token_ids)
    if type_table is not None:
        z = z + _look_up(type_table, 0 if type_ids is None else type_ids)
    if position_table is not None:
        in_order = np.arange(np.shape(token_ids)[-1])
        z = z + _look_up(position_table, in_order if position_ids is None else position_ids)
    return z


def embed_layer_norm(
    token_ids,
    word_table,
    gamma,
    beta,
    *,
    type_ids=None,
    type_table=None,
    position_table=None,
    position_ids=None,
    mask=None,
    eps=1e-12,
    dtype=None,
):
    z = embedding_sum(token_ids, word_table, type_ids, type_table, position_ids, position_table)
    output = layer_norm(z, gamma, beta, eps)
    return output if mask is None else np.where(np.asarray(mask)[..., None] != 0, output, 0.0)


def _mask_lengths(mask):
    length, batch = mask.shape
    first_zeros = [
        next((t for t in range(length) if mask[t, b] == 0), length) for b in range(batch)
    ]
    return np.array(first_zeros, np.int32).reshape(batch, 1)


def _packed_mask(mask):
    length, batch = mask.shape
    warps_m, warps_n, width = (1, 8, 6144) if length == 384 else (2, 2, 512)
    threads = 32 * warps_m * warps_n
    repeats = length // (16 * warps_m)
    u = np.arange(threads)
    words = np.zeros((batch, threads), np.uint32)
    for k in range(length // (2 * warps_n)):
        position = 16 * warps_n * (k // 8) + 16 * (u // (32 * warps_m))
        position += 2 * (u % 4) + 8 * (k // 4 % 2) + k % 2
        words |= (mask[position].T == 1).astype(np.uint32) << np.uint32(k)
    flat = np.zeros(batch * width, np.uint32)
    flat[: batch * repeats * threads] = np.tile(words, (1, repeats)).ravel()
    return flat.view(np.int32).reshape(batch, width)


def bert_emb_layer_norm(
    token_id,
    segment_id,
    input_mask,
    *,
    beta,
    gamma,
    word_embeddings,
    token_type_embeddings,
    position_embeddings,
    output_fp16=False,
    full_mask=False,
    mha_type_id=0,
    eps=1e-12,
):
    mask = np.asarray(input_mask)
    length = len(mask)
    z = embedding_sum(
        token_id,
        word_embeddings,
        segment_id,
        token_type_embeddings,
        np.arange(length)[:, None],
        position_embeddings,
    )
    is_packed = length in (64, 96, 128, 384) and (full_mask or mha_type_id != 0)
    mask_idx = _packed_mask(mask) if is_packed else _mask_lengths(mask)
    return layer_norm(z, gamma, beta, eps)[..., None, None], mask_idx


def skip_layer_norm(x, skip, gamma, beta, *, bias=None, eps=1e-12, return_sum=False):
    z = as_float64(x) + as_float64(skip) + (0.0 if bias is None else as_float64(bias))
    output = layer_norm(z, gamma, beta, eps)
    return (output, z) if return_sum else output


def rms_norm(x, gamma, *, skip=None, eps=1e-6, return_sum=False):
    z = as_float64(x) + (0.0 if skip is None else as_float64(skip))
    output = as_float64(gamma) * z / np.sqrt((z**2).mean(-1, keepdims=True) + eps) if z.size else z
    return (output, z) if return_sum else output


def real_pairs(queries, documents, query_mask=None, document_mask=None):
    """For each query and each document that has a token: their numbers and their real tokens."""
    real = [
        [np.flatnonzero(row) for row in (np.ones(x.shape[:2]) if mask is None else mask)]
        for x, mask in ((queries, query_mask), (documents, document_mask))
    ]
    return [(a, i, n, j) for a, i in enumerate(real[0]) for n, j in enumerate(real[1]) if len(j)]


def max_sim(queries, documents, *, use_wgmma=True, **masks):
    queries, documents = as_float64(queries), as_float64(documents)
    scores = np.zeros((len(queries), len(documents)))
    for a, i, n, j in real_pairs(queries, documents, **masks):
        scores[a, n] = (queries[a, i] @ documents[n, j].T).max(1).sum()
    return scores


def rotary(x, positions, frequencies):
    first, second = np.split(as_float64(x), 2, -1)
    angles = as_float64(positions)[..., None, None] * as_float64(frequencies)
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def normal_distribution(z):
    return 0.5 * np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2))


def bias_gelu(x, bias=None):
    z = as_float64(x) + (0.0 if bias is None else as_float64(bias))
    return z * normal_distribution(z)


def gelu_slope(z):
    return normal_distribution(z) + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def dense_gelu(x, kernel, bias, return_preactivation=False):
    preactivation = as_float64(x) @ as_float64(kernel)
    out = bias_gelu(preactivation, bias)
    return (out, preactivation) if return_preactivation else out


def dense_gelu_backward(x, kernel, preactivation, bias):
    out = (
        as_float64(x)
        @ as_float64(kernel).T
        * gelu_slope(as_float64(preactivation) + as_float64(bias))
    )
    return out, out.sum(tuple(range(out.ndim - 1)))


def dense_skip_layer_norm(x, kernel, **norm):
    return skip_layer_norm(as_float64(x) @ as_float64(kernel), **norm)


def dense_after_attention(x, skip, kernel, bias, gamma, beta, eps=1e-12, **named):
    hidden = dense_skip_layer_norm(x, kernel, skip=skip, bias=bias, gamma=gamma, beta=beta, eps=eps)
    wide = dense_gelu(hidden, named["up_kernel"], named["up_bias"])
    down = {name: named[f"down_{name}"] for name in ("kernel", "bias", "gamma", "beta")}
    out = dense_skip_layer_norm(wide, skip=hidden, **down, eps=eps)
    if "next_kernel" not in named:
        return out
    return out, out @ as_float64(named["next_kernel"]) + as_float64(named["next_bias"])


def dense_deferred_norm(x, kernel, skip, gamma):
    total = as_float64(x) @ as_float64(kernel) + as_float64(skip)
    squares = np.zeros((*total.shape[:-1], -(-total.shape[-1] // 128)))
    for part in range(squares.shape[-1]):
        squares[..., part] = (total[..., 128 * part : 128 * (part + 1)] ** 2).sum(-1)
    return total * as_float64(gamma), total, squares


def dense_sandwich_norm(x, kernel, inner_gamma, skip, gamma, eps=1e-6):
    inner = rms_norm(as_float64(x) @ as_float64(kernel), inner_gamma, eps=eps)
    return rms_norm(inner, gamma, skip=skip, eps=eps, return_sum=True)


def times_scales(x, scales):
    return as_float64(x) * (1 if scales is None else as_float64(scales)[..., None])


def gated(gates, values, activation):
    if activation == 0:
        return bias_gelu(gates) * values
    inner = np.sqrt(2 / np.pi) * (gates + 0.044715 * gates**3) if activation == 1 else gates / 2
    return gates * (1 + np.tanh(inner)) / 2 * values


def dense_gated(x, kernel, up=None, x_scales=None, activation=0):
    kernels = kernel[:, 0], kernel[:, 1] if up is None else up
    return gated(*(times_scales(x, x_scales) @ as_float64(each) for each in kernels), activation)


def turned(heads, rotation):
    turns = as_float64(rotation)[..., None, 0::2] + 1j * as_float64(rotation)[..., None, 1::2]
    first, second = np.split(heads, 2, -1)
    result = (first + 1j * second) * turns
    return np.concatenate([result.real, result.imag], -1)


def ready_heads(q, k, v, rotation, q_gamma=None, k_gamma=None, eps=1e-6):
    q, k = (x if g is None else rms_norm(x, g, eps=eps) for x, g in ((q, q_gamma), (k, k_gamma)))
    return turned(q, rotation), turned(k, rotation), v


def dense_heads(x, x_scales=None, **rest):
    qkv = [
        np.tensordot(times_scales(x, x_scales), as_float64(rest.pop(f"{part}_kernel")), 1)
        + as_float64(rest.pop(f"{part}_bias", 0.0))
        for part in "qkv"
    ]
    return ready_heads(*qkv, **rest)


def dense_rotary(x, kernel, rotation):
    qkv = np.tensordot(as_float64(x), as_float64(kernel), 1)
    qkv[..., :2, :, :] = turned(qkv[..., :2, :, :], rotation[..., None, :])
    return qkv


def sparse_head(vectors, table, text_indices, texts, bias=None):
    logits = as_float64(vectors) @ as_float64(table).T + (0 if bias is None else as_float64(bias))
    weights = np.zeros((len(vectors), texts, len(table)))
    for row, text in np.ndindex(weights.shape[:2]):
        weights[row, text] = np.log1p(logits[row, text_indices[row] == text].max(0, initial=0))
    return weights


def feed_forward(x, up, bias, down):
    return dense_gelu(x, up, bias) @ as_float64(down)


def interleave(x):
    *batch, tokens, width = x.shape
    interleaved = np.empty((*batch, width // 32, tokens, 32), x.dtype)
    for group in range(width // 32):
        interleaved[..., group, :, :] = x[..., 32 * group : 32 * (group + 1)]
    return interleaved


def deinterleave(x):
    *batch, groups, tokens, _ = x.shape
    plain = np.empty((*batch, tokens, 32 * groups), x.dtype)
    for group in range(groups):
        plain[..., 32 * group : 32 * (group + 1)] = x[..., group, :, :]
    return plain


def skip_layer_norm_interleaved(
    x, skip, gamma, beta, *, dq_scale_in, dq_scale_skip, q_scale, q_skip_scale=None, eps=2**-23
):
    def scaled(scale, values):
        return float(np.float32(scale)) * as_float64(values)

    z = deinterleave(scaled(dq_scale_in, x) + scaled(dq_scale_skip, skip))
    output = interleave(quantize(scaled(q_scale, layer_norm(z, gamma, beta, eps))))
    if q_skip_scale is None:
        return output
    return output, interleave(quantize(scaled(q_skip_scale, z)))


def attention_update(lse, go, *, update_type=0, sp=None, out_dtype=None):
    lse = np.stack([as_float64(part) for part in lse])
    go = np.stack([as_float64(part) for part in go])
    is_empty = np.isinf(lse)
    all_empty = is_empty.all(0)
    lse = np.where(is_empty, -np.inf, lse)
    peak = np.where(all_empty, 0.0, lse.max(0))
    weights = np.exp(lse - peak)
    total = np.where(all_empty, 1.0, weights.sum(0))
    output = (weights[..., None] * np.where(is_empty[..., None], 0.0, go)).sum(0) / total[..., None]
    merged_lse = np.where(all_empty, -np.inf, peak + np.log(total))
    return output, (merged_lse if update_type else None)
