"""The DeBERTa encoder, without a head."""

from flax import nnx

from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._deberta.embeddings import Embeddings
from jaxops.models._deberta.encoder import Encoder
from jaxops.models._deberta.names import DebertaCheckpoint
from jaxops.models._layers.encoder import EncoderModel, Inputs
from jaxops.models._layers.outputs import EncoderOutput


class DebertaModel(EncoderModel[DebertaConfig]):
    """DeBERTa v1, v2 or v3, from token ids to hidden states."""

    _checkpoint_class = DebertaCheckpoint

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        self.embeddings = Embeddings(self.settings, rngs)
        self.encoder = Encoder(self.settings, remat, rngs)

    def _encode(self, inputs: Inputs) -> EncoderOutput:
        embedded = self.embeddings(
            inputs.tokens, inputs.mask, inputs.type_ids, inputs.position_ids, inputs.mode
        )
        return self.encoder(embedded, inputs)

    def _freeze(self) -> None:
        self.encoder.freeze()
