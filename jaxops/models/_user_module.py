"""How a `Predictor` calls a user's own module, which takes ids and a mask."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._engine import inputs
from jaxops._engine.inputs import Inputs
from jaxops._engine.ladder import Size
from jaxops._engine.queue import Computation
from jaxops._layers.outputs import EncoderOutput, LogitsOutput, SpanOutput
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.settings import Precision


def takes(module: Any, parameter: str) -> bool:
    return parameter in inspect.signature(module).parameters


def frozen_copy(module: nnx.Module, precision: Precision) -> nnx.Module:
    """`for_inference`, for any module."""

    def is_model(node: Any) -> bool:
        return isinstance(node, Pretrained)

    frozen = jax.tree.map(
        lambda node: node.for_inference(precision=precision) if is_model(node) else jnp.copy(node),
        module,
        is_leaf=is_model,
    )
    frozen.eval()
    return frozen


def computation_of(module: Any, longest_text: int) -> Computation:
    """The module does not say whether it pools, so two lengths are traced to see."""

    def shape_for(length: int) -> tuple[int, ...]:
        size = Size(2, length, 3)
        joined = jax.ShapeDtypeStruct(inputs.shape_of(size), jnp.int32)
        return jax.eval_shape(lambda m, x: _call(m, inputs.read(x, size)), module, joined).shape

    length, is_packed = min(longest_text, 8), takes(module, "max_texts")
    long, short = shape_for(length), shape_for(length - 1)
    if (long[:2], short[:2], long[2:]) == ((2, length), (2, length - 1), short[2:]):
        return Computation(_call, is_per_text=False)
    leading = (2, 3) if is_packed else (2,)
    if long != short or long[: len(leading)] != leading:
        raise ValueError(
            "Predictor: the module must return [rows, tokens, ...], or else "
            f"[rows, {'max_texts, ' * is_packed}...], but for 2 rows of {length} tokens "
            f"{'and max_texts=3 ' * is_packed}it returned {long}."
        )
    return Computation(_call if is_packed else _call_for_one_text, is_per_text=True)


def _call(module: Any, batch: Inputs) -> jax.Array:
    offered = {
        "attention_mask": batch.segments,
        "token_type_ids": batch.type_ids,
        "max_texts": batch.prompt_lengths.shape[1],
    }
    named = {name: value for name, value in offered.items() if takes(module, name)}
    match output := module(batch.ids, *[batch.segments] * ("attention_mask" not in named), **named):
        case EncoderOutput():
            return output.last_hidden_state
        case LogitsOutput():
            return output.logits
        case SpanOutput():
            return jnp.stack([output.start_logits, output.end_logits], axis=-1)
        case jax.Array():
            return output
    raise TypeError(
        "Predictor: the module must return an array, or the output of one of jaxops.models, "
        f"but returned a {type(output).__name__}."
    )


def _call_for_one_text(module: Any, batch: Inputs) -> jax.Array:
    return _call(module, batch)[:, None]
