"""A model without a head: the arguments that all families take, and the way through layers."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxops._checkpoint.config import C
from jaxops._checkpoint.text_files import TextFiles
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.remat import rematerialised
from jaxops._layers.sequence import check_split
from jaxops._layers.texts import read_mask
from jaxops.core.arguments import read_array


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A call's arguments, checked. `tokens` holds ids `[B, S]`, or word vectors `[B, S, E]`."""

    tokens: jax.Array
    mask: jax.Array | None
    type_ids: jax.Array | None
    position_ids: jax.Array | None
    mode: DropoutMode
    output_hidden_states: bool
    output_attentions: bool

    def output(self, states: list[jax.Array], attentions: list[Any]) -> EncoderOutput:
        """As much as was asked for, of the embeddings and each layer's results."""
        return EncoderOutput(
            states[-1],
            hidden_states=tuple(states) if self.output_hidden_states else None,
            attentions=tuple(attentions) if self.output_attentions else None,
        )


class EncoderModel(Pretrained[C]):
    _architecture = "Model"
    _text_files: TextFiles

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> EncoderOutput:
        """Returns `.last_hidden_state`, `[B, S, hidden_size]`.

        Args:
            input_ids: integers `[B, S]`. One outside the vocabulary makes its row NaN.
            attention_mask: bool or integer `[B, S]`. 0 is padding, whose results mean nothing.
                1, 2, ... pack texts into a row, and each gives what it gives alone. A text that
                outruns the model's absolute positions is an error, or NaN if the mask is traced.
            token_type_ids: integers `[B, S]`, by default 0. Ignored without a type vocabulary.
            inputs_embeds: word vectors `[B, S, E]`, in place of `input_ids`.
            position_ids: integers `[B, S]`, `[1, S]` or `[S]`. Ignored without absolute positions.
            output_hidden_states: whether to fill `.hidden_states`.
            output_attentions: whether to fill `.attentions`, in memory that is quadratic in S.
            deterministic: whether to skip dropout, whatever `train()` and `eval()` have set.
            rngs: where dropout takes its keys, instead of the model's own streams.
        """
        tokens = self._read_tokens(input_ids, inputs_embeds)
        shape = tokens.shape[:2]
        check_split(self.settings.sequence_axis, shape[1], output_attentions)
        needs_more = output_attentions or deterministic is False or self.settings.sequence_axis
        if self.settings.precision and needs_more:
            raise ValueError("An FP8 copy has no dropout, output_attentions or split_sequence.")
        mask = read_mask("attention_mask", attention_mask, shape)
        types = positions = None
        if token_type_ids is not None:
            types = _read_ids("token_type_ids", token_type_ids, shape)
        if position_ids is not None:
            positions = _read_ids("position_ids", position_ids, shape, (1, shape[1]), shape[1:])
        mode = DropoutMode(deterministic, rngs)
        wanted = output_hidden_states, output_attentions
        return self._encode(Inputs(tokens, mask, types, positions, mode, *wanted))

    def _encode(self, inputs: Inputs) -> EncoderOutput:
        raise NotImplementedError

    def _use_fp8(self) -> None:
        """Replaces the layers of a frozen copy."""
        raise ValueError(
            f'precision="fp8" does not suit {self.config.model_type}, whose activations lie far '
            "outside that range. Use bfloat16."
        )

    def _read_tokens(self, ids: ArrayLike | None, vectors: ArrayLike | None) -> jax.Array:
        if ids is not None and vectors is None:
            tokens = _read_ids("input_ids", ids)
            if tokens.ndim != 2:
                raise ValueError(f"input_ids must have shape [B, S], but got {tokens.shape}.")
            return tokens
        if vectors is not None and ids is None:
            tokens, width = jnp.asarray(vectors), self.config.embedding_width
            if tokens.ndim != 3 or tokens.shape[2] != width:
                raise ValueError(
                    f"inputs_embeds must have shape [B, S, {width}], but got {tokens.shape}."
                )
            return tokens
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")


def _read_ids(name: str, ids: ArrayLike, *shapes: tuple[int, ...]) -> jax.Array:
    """Integers in one of `shapes`, if there are any."""
    given = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    array = jnp.asarray(read_array(name, given))
    if not jnp.isdtype(array.dtype, "integral"):
        raise TypeError(f"{name} must be integers, but got {array.dtype}.")
    if shapes and array.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, but got {array.shape}."
        )
    return array.astype(jnp.int32)


def make_layers(
    build: Callable[[Any, nnx.Rngs], nnx.Module], kinds: Iterable[Hashable], rngs: nnx.Rngs
) -> nnx.List:
    """`build(kind, rngs)` for each kind.

    Under a trace each kind is traced once, by itself. Before jax 0.12, each key that Flax draws
    takes time in proportion to all that has been traced so far.
    """
    if not isinstance(jnp.zeros(()), jax.core.Tracer):
        return nnx.List(build(kind, rngs) for kind in kinds)

    @jax.jit(static_argnums=0)
    def build_apart(kind: Hashable, rngs: nnx.Rngs) -> tuple[nnx.Module, nnx.State]:
        return build(kind, rngs), nnx.state(rngs, nnx.RngCount)

    layers = []
    for kind in kinds:
        layer, counts = build_apart(kind, rngs)
        nnx.update(rngs, counts)
        layers.append(layer)
    return nnx.List(layers)


def run_layer(
    run: Callable[..., Any], layer: nnx.Module, mode: DropoutMode, *arrays: Any, remat: bool
) -> Any:
    """`run(layer, mode, *arrays)`, which with `remat` is recomputed in the backward pass."""

    def with_rngs(layer: nnx.Module, rngs: nnx.Rngs | None, *arrays: Any) -> Any:
        return run(layer, DropoutMode(mode.deterministic, rngs), *arrays)

    if remat:
        return rematerialised(with_rngs, (layer, mode.rngs), *arrays)
    return run(layer, mode, *arrays)
