"""A model without a head: the arguments that all families take, and the way through layers."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxops._checkpoint.config import C
from jaxops._checkpoint.text_files import TextFiles
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import NO_DROPOUT, DropoutMode
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pretrained import Pretrained
from jaxops._layers.projections import is_stock
from jaxops._layers.remat import rematerialised
from jaxops._layers.selection import ALL_TOKENS, OneOfEachText, Pick, Selection
from jaxops._layers.sequence import check_split


@dataclasses.dataclass(frozen=True)
class Request:
    """What a call asks of the layers. Of their last result, it reads only the `selection`."""

    mode: DropoutMode
    output_hidden_states: bool = False
    output_attentions: bool = False
    selection: Selection = ALL_TOKENS

    def selection_in(self, index: int, blocks: Sequence[Any]) -> Selection:
        """The tokens for which that block must go on past its attention."""
        is_last = index == len(blocks) - 1 and not self.output_hidden_states
        # A user's module might read a token's neighbours.
        return self.selection if is_last and is_stock(blocks[index]) else ALL_TOKENS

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
    _is_per_text = False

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
            position_ids: integers `[B, S]`, `[1, S]` or `[S]`. For absolute or rotary positions.
            output_hidden_states: whether to fill `.hidden_states`.
            output_attentions: whether to fill `.attentions`, in memory that is quadratic in S.
            deterministic: whether to skip dropout, whatever `train()` and `eval()` have set.
            rngs: where dropout takes its keys, instead of the model's own streams.
        """
        given = input_ids, attention_mask, token_type_ids
        batch, request = self._read_call(
            *given,
            inputs_embeds=inputs_embeds,
            position_ids=position_ids,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            deterministic=deterministic,
            rngs=rngs,
        )
        with request.mode.in_effect():
            return self._with_summary(self._run(batch, request), batch)

    def _apply(
        self, batch: Batch, mode: DropoutMode = NO_DROPOUT, pick: Pick | None = None
    ) -> jax.Array:
        """The last hidden state, `[R, S, E]`. With `pick`, only the tokens that it reads hold."""
        # Those are the engine's batches. Training keeps every token, and so its dropout's masks.
        selection = OneOfEachText(pick, batch) if pick and batch.is_end_to_end else ALL_TOKENS
        return self._run(batch, Request(mode, selection=selection)).last_hidden_state

    def _read_call(
        self,
        *arrays: Any,
        inputs_embeds: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Batch, Request]:
        """`arrays` are the positional arguments of `Batch.from_mask`."""
        if arrays[0] is None and inputs_embeds is not None:
            shape, width = jnp.asarray(inputs_embeds).shape, self.config.embedding_width
            if shape[2:] != (width,):
                raise ValueError(f"inputs_embeds must have shape [B, S, {width}], but got {shape}.")
        batch = Batch.from_mask(*arrays, inputs_embeds=inputs_embeds, position_ids=position_ids)
        mode = DropoutMode(deterministic, rngs)
        return batch, Request(mode, output_hidden_states, output_attentions)

    def _run(self, batch: Batch, request: Request) -> EncoderOutput:
        if batch.encoded is not None:
            return EncoderOutput(batch.encoded)
        axis = self.settings.sequence_axis
        check_split(axis, batch.ids.shape[1], request.output_attentions)
        needs_more = request.output_attentions or request.mode.deterministic is False or axis
        if self.settings.precision and needs_more:
            raise ValueError("An FP8 copy has no dropout, output_attentions or split_sequence.")
        with request.mode.in_effect():
            return self._encode(batch, request)

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        raise NotImplementedError

    def _outline(self, batch: Batch) -> Any:
        """What `_encode` runs, as a `stack.Outline`, if it is made of the two usual blocks."""

    def _with_summary(self, output: EncoderOutput, batch: Batch) -> EncoderOutput:
        """Fills `pooler_output`, in a model that has a pooler."""
        return output

    def _use_fp8(self) -> None:
        """Replaces the layers of a frozen copy."""
        raise ValueError(
            f'precision="fp8" is not supported for {self.config.model_type}, since it has not been '
            "shown to stay accurate. Use bfloat16."
        )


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
        with (inner := DropoutMode(mode.deterministic, rngs)).in_effect():
            return run(layer, inner, *arrays)

    if remat:
        return rematerialised(with_rngs, (layer, mode.rngs), *arrays)
    return run(layer, mode, *arrays)
