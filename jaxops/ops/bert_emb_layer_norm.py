"""BERT's embeddings with TensorRT's layouts: sequence first, and a mask for its fused attention."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops.core.call import Implementation
from jaxops.core.op import Op
from jaxops.ops.embed_layer_norm import normalised_sum

_TENSORRT_SPELLINGS = {
    "bert_embeddings_layernorm_beta": "beta",
    "bert_embeddings_layernorm_gamma": "gamma",
    "bert_embeddings_word_embeddings": "word_embeddings",
    "bert_embeddings_token_type_embeddings": "token_type_embeddings",
    "bert_embeddings_position_embeddings": "position_embeddings",
}


def _packed_positions(length: int) -> np.ndarray:
    """The position that each bit of each of a sequence's words stands for, as `[words, bits]`."""
    warps_m, warps_n = (1, 8) if length == 384 else (2, 2)
    word, bit = np.ogrid[: 32 * warps_m * warps_n, : length // (2 * warps_n)]
    positions = 16 * warps_n * (bit // 8) + 8 * (bit // 4 % 2) + bit % 2
    positions = positions + 16 * (word // (32 * warps_m)) + 2 * (word % 4)
    return np.tile(positions, (length // (16 * warps_m), 1))


def _mask_idx(mask: jax.Array, full_mask: bool, mha_type_id: int) -> jax.Array:
    """Each sequence's length, or its packed words followed by zeros. `mask` is `[B, S]`."""
    length = mask.shape[1]
    scope = {"S": length, "full_mask": full_mask, "mha_type_id": mha_type_id}
    if not _op.spec.derived["packed"](scope):
        zeros = jnp.where(mask == 0, jax.lax.broadcasted_iota(jnp.int32, mask.shape, 1), length)
        return zeros.min(1, keepdims=True, initial=length)
    bits = (mask == 1)[:, _packed_positions(length)].astype(jnp.int32)
    words = (bits << jax.lax.broadcasted_iota(jnp.int32, bits.shape, 2)).sum(2)
    width = _op.spec.derived["W"](scope | {"packed": True})
    return jnp.pad(words, ((0, 0), (0, width - words.shape[1])))


def _back_to_back(mask_idx: jax.Array, length: int) -> jax.Array:
    """Closes the gaps between sequences. Outside the primitive, since it mixes batch entries."""
    used = len(_packed_positions(length))
    if used == mask_idx.shape[1]:
        return mask_idx
    sharding = jax.typeof(mask_idx).sharding
    if any(sharding.spec):
        mask_idx = jax.reshard(mask_idx, sharding.update(spec=jax.P()))
    words = mask_idx[:, :used].ravel()
    return jnp.pad(words, (0, mask_idx.size - words.size)).reshape(mask_idx.shape)


def _definition(
    *,
    token_id: jax.Array,
    segment_id: jax.Array,
    input_mask: jax.Array,
    beta: jax.Array,
    gamma: jax.Array,
    word_embeddings: jax.Array,
    token_type_embeddings: jax.Array,
    position_embeddings: jax.Array,
    full_mask: bool,
    mha_type_id: int,
    eps: float,
    **_: Any,
) -> dict[str, jax.Array]:
    lookups = [
        (word_embeddings, token_id),
        (token_type_embeddings, segment_id),
        (position_embeddings, jax.lax.broadcasted_iota(jnp.int32, token_id.shape, 0)),
    ]
    return {
        "embedded_input": normalised_sum(lookups, gamma, beta, eps)[..., None, None],
        "mask_idx": _mask_idx(input_mask.T, full_mask, mha_type_id),
    }


_op = Op("bert_emb_layer_norm", _definition)


@_op.public
def bert_emb_layer_norm(
    token_id: ArrayLike,
    segment_id: ArrayLike,
    input_mask: ArrayLike,
    *,
    beta: ArrayLike | None = None,
    gamma: ArrayLike | None = None,
    word_embeddings: ArrayLike | None = None,
    token_type_embeddings: ArrayLike | None = None,
    position_embeddings: ArrayLike | None = None,
    output_fp16: bool = False,
    full_mask: bool = False,
    mha_type_id: int = 0,
    eps: float = 1e-12,
    implementation: Implementation = None,
    **tensorrt_weights: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """TensorRT's embedding+LayerNorm plugin. In a Flax model, prefer `embed_layer_norm`.

        embedded_input[t, b] = LN(word[token_id[t, b]] + type[segment_id[t, b]] + position[t])

    A row with an id outside its table is all NaN. All five weights are required, in float32, under
    these names or under TensorRT's, which start with `bert_embeddings_`.

    Args:
        token_id: integers `[S, B]`.
        segment_id: integers `[S, B]`.
        input_mask: `[S, B]`. It shapes `mask_idx` and nothing else.
        beta: `[E]`.
        gamma: `[E]`.
        word_embeddings: `[V, E]`.
        token_type_embeddings: `[Vt, E]`.
        position_embeddings: `[Pmax, E]`, with `S <= Pmax`.
        output_fp16: whether `embedded_input` is float16, not float32.
        full_mask: asks for the packed mask, which needs an S of 64, 96, 128 or 384.
        mha_type_id: 1 and 2 ask for the packed mask if S is one of those.
        eps: added to the variance.
        implementation: "cuda", "xla", or None for the kernel wherever it can run.
        **tensorrt_weights: weights under TensorRT's names.

    Returns:
        `embedded_input` `[S, B, E, 1, 1]`, and `mask_idx` int32 `[B, W]`: each sequence's length up
        to its mask's first zero (W = 1), or the packed mask that TensorRT's fused attention reads.
    """
    weights = {
        "beta": beta,
        "gamma": gamma,
        "word_embeddings": word_embeddings,
        "token_type_embeddings": token_type_embeddings,
        "position_embeddings": position_embeddings,
    }
    for spelling, weight in tensorrt_weights.items():
        if spelling not in _TENSORRT_SPELLINGS:
            raise TypeError(
                f"bert_emb_layer_norm: got an unexpected keyword argument {spelling!r}."
            )
        name = _TENSORRT_SPELLINGS[spelling]
        if weights[name] is not None:
            raise TypeError(f"bert_emb_layer_norm: got both {name} and {spelling}. Pass one.")
        weights[name] = weight
    results = _op(
        token_id=token_id,
        segment_id=segment_id,
        input_mask=input_mask,
        **weights,
        output_fp16=output_fp16,
        full_mask=full_mask,
        mha_type_id=mha_type_id,
        eps=eps,
        implementation=implementation,
    )
    embedded, mask_idx = results["embedded_input"], results["mask_idx"]
    is_packed = mask_idx.shape[1] > 1
    return embedded, _back_to_back(mask_idx, embedded.shape[0]) if is_packed else mask_idx
