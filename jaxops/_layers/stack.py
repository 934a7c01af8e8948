"""Reads an encoder into the `layer_stack` op, which stands in for it on few tokens.

The matrices are passed as they lie, so nothing is held twice. A model with any part that is not
just as it was built keeps the usual path.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._layers import activations
from jaxops._layers.batch import Batch
from jaxops._layers.embeddings import Parts
from jaxops._layers.feed_forward import GatedIntermediate, Intermediate, OutputProjection
from jaxops._layers.norm import LayerNorm, Norm, OffsetRMSNorm, RMSNorm
from jaxops._layers.pattern import Pattern
from jaxops._layers.post_norm import PostNormBlock
from jaxops._layers.pre_norm import (
    GatedFeedForward,
    GatedMlp,
    GroupedAttention,
    PreNormBlock,
    RotaryAttention,
)
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.projections import is_fusable_in, is_sharded
from jaxops._layers.self_attention import SelfAttention
from jaxops._layers.settings import Settings
from jaxops.core.call import Options, flatten, nest
from jaxops.ops._gemm import fusion
from jaxops.ops._layer_stack import ACTIVATIONS, MOST_TOKENS, layer_stack, most_tokens

_KERNELS = ("query", "key", "value", "output", "first", "second", "down")


class Outline(NamedTuple):
    """What a family's `_encode` runs. Pre-norm blocks have a `final_norm`."""

    embeddings: Parts
    blocks: Sequence[Any]
    patterns: Sequence[Pattern]
    final_norm: Norm | None = None
    word_scale: float = 1


class Stack(NamedTuple):
    """All of the op's arguments but a batch's."""

    options: Options
    weights: dict[str, Any]

    @property
    def most_tokens(self) -> int:
        return most_tokens(self.weights["word_table"].shape[1])


class _Misfit(Exception):
    """Says why a model keeps the usual path."""


def read(model: Any) -> Stack | None:
    """From one that is frozen. None if it does not fit the kernels."""
    leaves, structure = jax.tree.flatten(model._encoder)
    found: list[Any] = []

    @jax.jit
    def derive(traced: list[jax.Array]) -> list[jax.Array | None]:
        options, weights = _read(jax.tree.unflatten(structure, traced))
        originals = dict(zip(map(id, traced), leaves, strict=True))
        operands = flatten(weights)
        found[:] = options, [*operands], [originals.get(id(x)) for x in operands.values()]
        return [None if id(x) in originals else x for x in operands.values()]  # Or they are copied.

    try:
        derived, (options, slots, kept) = derive(leaves), found
    except _Misfit:
        return None
    arrays = [x if x is not None else y for x, y in zip(kept, derived, strict=True)]
    return Stack(options, nest(slots, arrays))


def obstacle(model: Any) -> str | None:
    """Why a model's small batches would keep the usual path, if they would."""
    if not isinstance(model, Pretrained):
        raise TypeError(f"model must be one of jaxops.models, but got {type(model).__name__}.")
    if is_sharded(model):
        return "it is spread over several devices"
    try:
        jax.eval_shape(lambda model: _read(model._frozen()._encoder).weights, model)
    except _Misfit as misfit:
        return str(misfit)
    return None


def _read(encoder: Any) -> Stack:
    settings, dtype = encoder.settings, encoder.settings.dtype
    length = most_tokens(encoder.config.hidden_size)
    _require(not settings.precision, "it computes in FP8")
    _require(not settings.sequence_axis, "its sequences are split")
    _require(settings.implementation != "xla", 'its implementation is "xla"')
    _require(dtype in (jnp.float16, jnp.bfloat16), f"it computes in {dtype}, not in 16 bits")
    _require(fusion.is_on_hopper(), f"the kernels need {fusion.HOPPER}")
    _require(length, f"its hidden size is over {max(MOST_TOKENS)}")
    # A rotation then has a row for each position that a text can have.
    ids = np.zeros((1, length), np.int32)
    positions = np.arange(length) % (encoder.config.longest_text or length)
    outline = encoder._outline(Batch.from_mask(ids, None, position_ids=positions))
    _require(outline, "the kernels lack its kind of attention")
    family = next(kind for kind in type(encoder).__mro__ if "_encode" in vars(kind))
    _require("_outline" in vars(family), f"{family.__name__} has an _encode of its own")
    as_built(encoder, type(encoder))
    _require(len(outline.blocks), "it has no layers")
    arguments = _read_embeddings(outline, settings) | _read_blocks(outline, dtype)
    arguments |= _read_patterns(outline.patterns)
    arguments["scale"] = arguments["scale"] or arguments["D"] ** -0.5
    options, inputs = layer_stack.read(ids=ids, ends=ids, **arguments, implementation=None)
    try:
        scope = layer_stack.scope(options, flatten(inputs))
        broken = scope.first_broken(layer_stack.spec.kernel_limits)
    except (TypeError, ValueError) as error:
        broken = error
    _require(not broken, str(broken).rstrip("."))
    return Stack(options, {name: x for name, x in inputs.items() if x is not ids})


def as_built(module: Any, *kinds: type) -> Any:
    """The module, if it is one of `kinds`. A subclass must declare that it `infers_as_base`."""
    kind = type(module)
    kind = kind.__bases__[0] if vars(kind).get("infers_as_base") else kind
    _require(kind in kinds, f"{kind.__name__} stands in place of {kinds[0].__name__}")
    for name in vars(module):
        _require(not inspect.isfunction(getattr(kind, name, None)), f"a {name} method was replaced")
    return module


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _Misfit(otherwise)


class _Projection(NamedTuple):
    kernel: jax.Array
    bias: jax.Array | None


class _Block(NamedTuple):
    """Either kind of block. `projections` go by the op's names, and `norms` are in order."""

    projections: dict[str, _Projection]
    activation: str
    is_gated: bool
    settings: Settings[Any]
    norms: list[Any]
    output_norms: Sequence[Any] = ()
    head_norms: Sequence[Any] = ()


def _read_embeddings(outline: Outline, settings: Settings[Any]) -> dict[str, Any]:
    parts = outline.embeddings
    _require(parts.projection is None, "its embeddings are projected")
    tables = {"word": parts.words, "type": parts.types, "position": parts.positions}
    return {
        f"{name}_table": as_built(table, nnx.Embed).embedding[...]
        for name, table in tables.items()
        if table is not None
    } | {
        "word_scale": outline.word_scale,
        "first_position": settings.config.first_position,
        "norms_embeddings": parts.norm is not None,
    }


def _read_blocks(outline: Outline, dtype: Any) -> dict[str, Any]:
    blocks, final_norm = outline.blocks, outline.final_norm
    is_post_norm = final_norm is None
    read = [(_read_post_norm if is_post_norm else _read_pre_norm)(x, dtype) for x in blocks]
    first, config = read[0], read[0].settings.config
    _require(all(_form(block) == _form(first) for block in read), "its layers differ")
    activation = activations.ACTIVATIONS[first.activation]
    _require(activation in ACTIVATIONS, f"the kernels lack the activation {first.activation}")

    norms = [norm for block in read for norm in block.norms]
    if not is_post_norm:
        norms = [*(norms[1:] if norms[0] is None else norms), final_norm]
    if outline.embeddings.norm is not None:  # Then the first block has no norm before it.
        norms.insert(0, outline.embeddings.norm)
    has_betas = type(norms[-1]) is LayerNorm

    def table(norms: list[Any], *, are_layer_norms: bool = False) -> Any:
        for norm in norms:
            as_built(norm, *((LayerNorm,) if are_layer_norms else (RMSNorm, OffsetRMSNorm)))
            _require(norm.settings == first.settings, "its norms differ")
        return _table([[x.weights()[0] if are_layer_norms else x.gamma()] for x in norms])

    kernels = {name: [x.projections[name].kernel for x in read] for name in first.projections}
    return kernels | {
        "biases": _biases(read),
        "gammas": table(norms, are_layer_norms=has_betas),
        "betas": _table([[norm.weights()[1]] for norm in norms]) if has_betas else None,
        "output_gammas": table([norm for block in read for norm in block.output_norms]),
        "head_gammas": table([norm for block in read for norm in block.head_norms]),
        "H": config.num_attention_heads,
        "Hk": getattr(config, "num_key_value_heads", config.num_attention_heads),
        "D": config.head_dim,
        "is_post_norm": is_post_norm,
        "is_gated": first.is_gated,
        "activation": ACTIVATIONS.index(activation),
        "eps": config.layer_norm_eps,
    }


def _form(block: _Block) -> Any:
    """What all layers must have in common."""
    shapes = {name: projection.kernel.shape for name, projection in block.projections.items()}
    counts = len(block.output_norms), len(block.head_norms)
    return shapes, counts, block.activation, block.is_gated, block.settings


def _biases(blocks: list[_Block]) -> jax.Array | None:
    rows = [[x.projections[name] for name in _KERNELS if name in x.projections] for x in blocks]
    if all(bias is None for row in rows for _, bias in row):
        return None
    return _table(
        [
            [jnp.zeros(x.shape[1], x.dtype) if bias is None else bias for x, bias in row]
            for row in rows
        ]
    )


def _table(rows: list[list[jax.Array]]) -> jax.Array | None:
    """In float32, with each row's vectors end to end."""
    if not rows:
        return None
    joined = jnp.concatenate([vector for row in rows for vector in row], dtype=jnp.float32)
    return joined.reshape(len(rows), -1)


def _read_post_norm(block: Any, dtype: Any) -> _Block:
    attention = as_built(as_built(block, PostNormBlock).attention.self, SelfAttention)
    endings = [as_built(x, OutputProjection) for x in (block.attention.output, block.output)]
    inner = as_built(block.intermediate, Intermediate, GatedIntermediate)
    linears = {"output": endings[0].dense, "down": endings[1].dense}
    if is_gated := isinstance(inner, GatedIntermediate):
        linears |= {"first": inner.gate_proj, "second": inner.up_proj}
    else:
        linears |= {"first": inner.dense}
    _require(joined := attention.joined_weights(dtype), "its projections were replaced")
    projections = _projections(linears, dtype) | {"query": _Projection(*joined)}
    norms = [ending.LayerNorm for ending in endings]
    return _Block(projections, inner.activation, is_gated, attention.settings, norms)


def _read_pre_norm(block: Any, dtype: Any) -> _Block:
    attention = as_built(as_built(block, PreNormBlock).attn, RotaryAttention, GroupedAttention)
    mlp, head_norms = as_built(block.mlp, GatedFeedForward, GatedMlp), []
    if isinstance(attention, RotaryAttention):
        linears = {"query": attention.Wqkv, "output": attention.Wo}
    else:
        linears = {"query": attention.q_proj, "key": attention.k_proj, "value": attention.v_proj}
        linears |= {"output": attention.o_proj}
        head_norms = _both_or_neither(attention.q_norm, attention.k_norm)
    if isinstance(mlp, GatedFeedForward):
        linears |= {"first": mlp.Wi, "down": mlp.Wo}
        activation = mlp.settings.config.hidden_act
    else:
        linears |= {"first": mlp.gate_proj, "second": mlp.up_proj, "down": mlp.down_proj}
        activation = mlp.activation
    return _Block(
        _projections(linears, dtype),
        activation,
        is_gated=True,
        settings=attention.settings,
        norms=[block.attn_norm, block.mlp_norm],
        output_norms=_both_or_neither(block.attn_output_norm, block.mlp_output_norm),
        head_norms=head_norms,
    )


def _both_or_neither(*norms: Norm | None) -> list[Norm | None]:
    return [*norms] if any(norm is not None for norm in norms) else []


def _projections(linears: dict[str, Any], dtype: Any) -> dict[str, _Projection]:
    _require(
        all(is_fusable_in(x, dtype) for x in linears.values()), "its projections were replaced"
    )
    return {
        name: _Projection(x.kernel[...], None if x.bias is None else x.bias[...])
        for name, x in linears.items()
    }


def _read_patterns(patterns: Sequence[Pattern]) -> dict[str, Any]:
    """Layers may differ only in being local, with a window and a rotation of their own."""
    usual = next((x for x in patterns if x.window is None), patterns[0])
    local = next((x for x in patterns if x.window is not None), usual)
    _require(all(x is usual or x is local for x in patterns), "its layers attend in several ways")
    return {
        "rotation": None if usual.rotation is None else usual.rotation[0],
        "local_rotation": None if local is usual or local.rotation is None else local.rotation[0],
        "distance_bias": usual.distance_bias,
        "is_causal": usual.is_causal,
        "local_layers": sum((x.window is not None) << i for i, x in enumerate(patterns)),
        "window": local.window or 0,
        "scale": usual.scale,
    }
