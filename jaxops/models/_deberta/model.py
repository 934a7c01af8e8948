"""The DeBERTa encoder, without a head."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxops.core.arguments import read_array
from jaxops.models._deberta.embeddings import Embeddings
from jaxops.models._deberta.encoder import Encoder
from jaxops.models._layers.dropout import DropoutMode
from jaxops.models._layers.outputs import EncoderOutput
from jaxops.models._layers.pretrained import Pretrained
from jaxops.models._layers.sequence import check_split
from jaxops.models._layers.texts import read_mask


class DebertaModel(Pretrained):
    """DeBERTa v1, v2 or v3, from token ids to hidden states."""

    _architecture = "Model"

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        self.embeddings = Embeddings(self.settings, rngs)
        self.encoder = Encoder(self.settings, remat, rngs)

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
        mask = read_mask("DebertaModel: attention_mask", attention_mask, shape)
        types = positions = None
        if token_type_ids is not None:
            types = _read_ids("token_type_ids", token_type_ids, shape)
        if position_ids is not None:
            positions = _read_ids("position_ids", position_ids, shape, (1, shape[1]), shape[1:])
        mode = DropoutMode(deterministic, rngs)
        embedded = self.embeddings(tokens, mask, types, positions, mode)
        return self.encoder(embedded, mask, mode, output_hidden_states, output_attentions)

    def _read_tokens(self, ids: ArrayLike | None, vectors: ArrayLike | None) -> jax.Array:
        if ids is not None and vectors is None:
            tokens = _read_ids("input_ids", ids)
            if tokens.ndim != 2:
                raise ValueError(
                    f"DebertaModel: input_ids must have shape [B, S], but got {tokens.shape}."
                )
            return tokens
        if vectors is not None and ids is None:
            tokens, width = jnp.asarray(vectors), self.config.embedding_width
            if tokens.ndim != 3 or tokens.shape[2] != width:
                raise ValueError(
                    f"DebertaModel: inputs_embeds must have shape [B, S, {width}], "
                    f"but got {tokens.shape}."
                )
            return tokens
        raise ValueError("DebertaModel: pass exactly one of input_ids and inputs_embeds.")


def _read_ids(name: str, ids: ArrayLike, *shapes: tuple[int, ...]) -> jax.Array:
    """Integers in one of `shapes`, if there are any."""
    given = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    array = jnp.asarray(read_array(f"DebertaModel: {name}", given))
    if not jnp.isdtype(array.dtype, "integral"):
        raise TypeError(f"DebertaModel: {name} must be integers, but got {array.dtype}.")
    if shapes and array.shape not in shapes:
        raise ValueError(
            f"DebertaModel: {name} must have shape {' or '.join(map(str, shapes))}, "
            f"but got {array.shape}."
        )
    return array.astype(jnp.int32)
