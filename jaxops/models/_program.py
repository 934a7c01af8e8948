"""What a batch is run through: one of our models, or a user's module around an encoder."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._engine.replica import has_kernels
from jaxops._layers.encoder import EncoderModel
from jaxops._layers.outputs import EncoderOutput, LogitsOutput, SpanOutput
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.settings import Precision


@dataclasses.dataclass(frozen=True)
class Program:
    """`run(module, inputs)` takes ids, mask and token types as one array, `[3, rows, length]`.

    It gives `[rows, texts, ...]` if it `pools`, and otherwise `[rows, length, ...]`.
    """

    run: Callable[[Any, jax.Array], jax.Array]
    pools: bool
    texts_in_row: Callable[[int], int]
    takes_types: bool


def encoders_in(module: Any) -> list[EncoderModel[Any]]:
    modules = nnx.iter_modules(module) if isinstance(module, nnx.Module) else ()
    encoders = [node for _, node in modules if isinstance(node, EncoderModel)]
    if not encoders or not callable(module):
        raise TypeError(
            "Predictor: model must be one of jaxops.models, or an nnx.Module that holds one, "
            f"but got {type(module).__name__}."
        )
    return encoders


def skips_other_texts(module: nnx.Module, devices: list[Any]) -> bool:
    """Whether attention runs on the kernels. The portable path scores all pairs in a row."""
    settings = encoders_in(module)[0].settings
    return (
        all(map(has_kernels, devices))
        and settings.implementation != "xla"
        and settings.dtype.itemsize == 2
        and settings.config.head_dim in (32, 64, 128)
    )


def frozen_copy(module: nnx.Module, precision: Precision) -> nnx.Module:
    """`for_inference`, for any module."""
    if isinstance(module, Pretrained):
        return module.for_inference(precision=precision)

    def is_model(node: Any) -> bool:
        return isinstance(node, Pretrained)

    frozen = jax.tree.map(
        lambda node: node.for_inference(precision=precision) if is_model(node) else jnp.copy(node),
        module,
        is_leaf=is_model,
    )
    frozen.eval()
    return frozen


def program_of(module: Any, longest_row: int, tokens_per_text: int = 4) -> Program:
    """A user's module gets packed rows only if it takes `max_texts`, and so knows of them."""
    parameters = inspect.signature(module).parameters
    takes_count = "max_texts" in parameters
    is_ours = isinstance(module, Pretrained)

    def texts_in_row(length: int) -> int:
        return -(-length // tokens_per_text) if takes_count or is_ours else 1

    def call(module: Any, inputs: jax.Array, count: int) -> jax.Array:
        ids, mask, types = inputs
        offered = {"attention_mask": mask, "token_type_ids": types, "max_texts": count}
        named = {name: value for name, value in offered.items() if name in parameters}
        return _as_array(module(ids, *(() if "attention_mask" in named else (mask,)), **named))

    pools = takes_count if is_ours else _pools(call, module, min(longest_row, 8), takes_count)

    def run(module: Any, inputs: jax.Array) -> jax.Array:
        result = call(module, inputs, texts_in_row(inputs.shape[2]))
        return result[:, None] if pools and not takes_count else result

    return Program(run, pools, texts_in_row, "token_type_ids" in parameters)


def _as_array(output: Any) -> jax.Array:
    match output:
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


def _pools(call: Callable[..., jax.Array], module: Any, length: int, takes_count: bool) -> bool:
    """Whether a result has an entry for each text, and not for each token."""

    def shape_for(length: int) -> tuple[int, ...]:
        inputs = jax.ShapeDtypeStruct((3, 2, length), jnp.int32)
        return jax.eval_shape(lambda *given: call(*given, 3), module, inputs).shape

    long, short = shape_for(length), shape_for(length - 1)
    if (long[:2], short[:2], long[2:]) == ((2, length), (2, length - 1), short[2:]):
        return False
    leading = (2, 3) if takes_count else (2,)
    if long != short or long[: len(leading)] != leading:
        raise ValueError(
            "Predictor: the module must return [rows, tokens, ...], or else "
            f"[rows, {'max_texts, ' * takes_count}...], but for 2 rows of {length} tokens "
            f"{'and max_texts=3 ' * takes_count}it returned {long}."
        )
    return True
