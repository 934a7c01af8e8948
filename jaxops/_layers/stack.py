"""Reads a model's blocks into the `layer_stack` op, which stands in for them on few tokens.

The kernels are passed as they lie, so nothing is held twice. Blocks are read at each trace, and
any that are not just as they were built keep the usual path.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers import activations
from jaxops._layers.encoder import Request
from jaxops._layers.feed_forward import GatedIntermediate, Intermediate, OutputProjection
from jaxops._layers.norm import LayerNorm, Norm, OffsetRMSNorm, RMSNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.post_norm import PostNormBlock
from jaxops._layers.pre_norm import (
    GatedFeedForward,
    GatedMlp,
    GroupedAttention,
    PreNormBlock,
    RotaryAttention,
)
from jaxops._layers.projections import is_fusable_in
from jaxops._layers.self_attention import SelfAttention
from jaxops._layers.settings import Settings
from jaxops.core.call import flatten
from jaxops.core.scope import Argument, Scope
from jaxops.ops._gemm import fusion
from jaxops.ops._layer_stack import ACTIVATIONS, MOST_TOKENS, layer_stack, most_tokens

# For each stack of blocks that has been traced, why it kept the usual path, or None.
Verdicts = list[str | None]
_verdicts = contextvars.ContextVar[Verdicts | None]("stack_verdicts", default=None)
_KERNELS = ("query", "key", "value", "output", "first", "second", "down")


@contextlib.contextmanager
def allowed(is_allowed: bool = True) -> Iterator[Verdicts]:
    """Only in a trace that is for one GPU, and that nothing will differentiate, map or export."""
    verdicts = Verdicts()
    token = _verdicts.set(verdicts if is_allowed else None)
    try:
        yield verdicts
    finally:
        _verdicts.reset(token)


def run(
    blocks: Sequence[Any],
    embedded: jax.Array,
    patterns: Sequence[Pattern],
    request: Request,
    final_norm: Norm | None = None,
) -> EncoderOutput | None:
    """What `run_blocks` gives, or None if that must run. Pre-norm blocks have a `final_norm`."""
    if (verdicts := _verdicts.get()) is None:
        return None
    try:
        _check_call(blocks, embedded, request)
        arguments = _read_blocks(blocks, final_norm, embedded.dtype) | _read_patterns(patterns)
        arguments["scale"] = arguments["scale"] or arguments["D"] ** -0.5
        if arguments["segments"] is None:
            arguments["segments"] = jnp.ones(embedded.shape[:2], jnp.int32)
        options, inputs = layer_stack.read(x=embedded, **arguments, implementation=None)
        _check_limits(inputs, options.attributes)
    except _Misfit as misfit:
        verdicts.append(str(misfit))
        return None
    verdicts.append(None)
    return EncoderOutput(layer_stack.apply(options, inputs)["out"])


class _Misfit(Exception):
    """Says why the blocks keep the usual path."""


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


def _check_call(blocks: Sequence[Any], embedded: jax.Array, request: Request) -> None:
    rows, length, width = embedded.shape
    _require(most_tokens(width), f"its hidden size is over {max(MOST_TOKENS)}")
    _require(0 < rows * length <= most_tokens(width), "there are too many tokens")
    _require(len(blocks), "it has no layers")
    wants_more = request.output_hidden_states or request.output_attentions
    _require(not wants_more, "the results of each layer are wanted")
    modules = (module for block in blocks for _, module in nnx.iter_modules(block))
    dropouts = (module for module in modules if isinstance(module, nnx.Dropout))
    _require(not any(map(request.mode.drops, dropouts)), "dropout is on")


def _check_limits(inputs: dict[str, Any], attributes: dict[str, Any]) -> None:
    types = [
        Argument(slot.tensor, slot.part, x.shape, x.dtype.name)
        for slot, x in flatten(inputs).items()
    ]
    try:
        broken = Scope(layer_stack.spec, types, attributes).first_broken(
            layer_stack.spec.kernel_limits
        )
    except (TypeError, ValueError) as error:
        broken = error
    _require(not broken, str(broken).rstrip("."))


def _read_blocks(blocks: Sequence[Any], final_norm: Norm | None, dtype: Any) -> dict[str, Any]:
    is_post_norm = final_norm is None
    read = [(_read_post_norm if is_post_norm else _read_pre_norm)(x, dtype) for x in blocks]
    first, config = read[0], read[0].settings.config
    _require(first.settings.implementation != "xla", 'its implementation is "xla"')
    _require(dtype in (jnp.float16, jnp.bfloat16), f"it computes in {dtype}, not in 16 bits")
    _require(fusion.is_on_hopper(), "the kernels need an H100 or H200 and a build for it")
    _require(first.settings.sequence_axis is None, "its sequences are split")
    _require(all(_outline(block) == _outline(first) for block in read), "its layers differ")
    activation = activations.ACTIVATIONS[first.activation]
    _require(activation in ACTIVATIONS, f"the kernels lack the activation {first.activation}")

    norms = [norm for block in read for norm in block.norms] + [final_norm] * (not is_post_norm)
    norms = norms[1:] if norms[0] is None else norms  # The embeddings end in a norm.
    has_betas = type(norms[-1]) is LayerNorm

    def table(norms: list[Any], *, are_layer_norms: bool = False) -> Any:
        for norm in norms:
            _as_built(norm, *((LayerNorm,) if are_layer_norms else (RMSNorm, OffsetRMSNorm)))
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
        "norms_input": len(norms) % 2,
        "is_gated": first.is_gated,
        "activation": ACTIVATIONS.index(activation),
        "eps": config.layer_norm_eps,
    }


def _outline(block: _Block) -> Any:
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
    attention = _as_built(_as_built(block, PostNormBlock).attention.self, SelfAttention)
    endings = [_as_built(x, OutputProjection) for x in (block.attention.output, block.output)]
    inner = _as_built(block.intermediate, Intermediate, GatedIntermediate)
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
    attention = _as_built(_as_built(block, PreNormBlock).attn, RotaryAttention, GroupedAttention)
    mlp, head_norms = _as_built(block.mlp, GatedFeedForward, GatedMlp), []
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


def _as_built(module: Any, *kinds: type) -> Any:
    """The module, if it is one of `kinds`. A subclass must declare that it `infers_as_base`."""
    kind = type(module)
    kind = kind.__bases__[0] if vars(kind).get("infers_as_base") else kind
    _require(kind in kinds, f"a {kind.__name__} stands in place of a {kinds[0].__name__}")
    return module


def _read_patterns(patterns: Sequence[Pattern]) -> dict[str, Any]:
    """Layers may differ only in being local, with a window and a rotation of their own."""
    usual = next((x for x in patterns if x.window is None), patterns[0])
    local = next((x for x in patterns if x.window is not None), usual)
    _require(all(x is usual or x is local for x in patterns), "its layers attend in several ways")
    return {
        "segments": usual.segments,
        "key_segments": usual.key_segments,
        "rotation": usual.rotation,
        "local_rotation": None if local is usual else local.rotation,
        "distance_bias": usual.distance_bias,
        "is_causal": usual.is_causal,
        "local_layers": sum((x.window is not None) << i for i, x in enumerate(patterns)),
        "window": local.window or 0,
        "scale": usual.scale,
    }
