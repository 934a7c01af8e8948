"""The heads that transformers gives all its decoders."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._layers import heads, pooling
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.selection import Pick
from jaxops.models._decoder.config import D
from jaxops.models._decoder.model import DecoderModel


class OnDecoder(heads.WithHead[D]):
    _encoder_name = "model"
    model: DecoderModel[D]


class LastTokenClassifier(OnDecoder[D], heads.SequenceClassifier[D]):
    _heads = ("classifier",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.classifier = self._scorer(self.config.num_labels, rngs, use_bias=False)

    @property
    def _pick(self) -> Pick | None:
        return self._last_token

    def _last_token(self, hidden: jax.Array, batch: Batch) -> jax.Array:
        """Heads trained in transformers never read the padding's id, even where it ends a text."""
        if self.config.pad_token_id is None or batch.ids.ndim == 3:
            return pooling.last(hidden, batch)
        return pooling.last_where(batch.ids != self.config.pad_token_id, hidden, batch)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, hidden)


class NextTokenScorer(OnDecoder[D], heads.CausalLM[D]):
    _heads = ("lm_head",)
    lm_head: nnx.Linear | None = None

    def _build_head(self, rngs: nnx.Rngs) -> None:
        if not self.config.tie_word_embeddings:
            self.lm_head = self._scorer(self.config.vocab_size, rngs, use_bias=False)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        if self.lm_head is None:
            logits = heads.tied_logits(self.model.embed_tokens, hidden, self.token_ids)
            return logits.astype(jnp.float32)
        return heads.logits_of(self.lm_head, hidden, self.token_ids)
