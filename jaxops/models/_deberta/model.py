"""The DeBERTa encoder, without a head."""

from typing import Any

from flax import nnx

from jaxops._layers.batch import Batch
from jaxops._layers.embeddings import Embeddings
from jaxops._layers.encoder import EncoderModel, Request
from jaxops._layers.fp8 import Fp8Encoder, Fp8Layer
from jaxops._layers.outputs import EncoderOutput
from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._deberta.encoder import Encoder
from jaxops.models._deberta.names import DebertaCheckpoint


class DebertaModel(EncoderModel[DebertaConfig]):
    """DeBERTa v1, v2 or v3, from token ids to hidden states."""

    _checkpoint_class = DebertaCheckpoint

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        self.embeddings = Embeddings(self.settings, rngs, projects=True)
        self.encoder: Any = Encoder(self.settings, remat, rngs)

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        return self.encoder(self.embeddings(batch, request.mode), batch, request)

    def _freeze(self) -> None:
        self.encoder.freeze()

    def _use_fp8(self) -> None:
        def in_fp8(layer: Any) -> Fp8Layer:
            attention = layer.attention.self
            return Fp8Layer(layer, attention.ready_positions, **attention.score_options)

        # A convolution is part of the first layer.
        layers = self.encoder.layer[self.config.has_convolution :]
        self.encoder = Fp8Encoder(self.encoder, map(in_fp8, layers))
