"""The stack of layers, and the table of relative positions that they share."""

from functools import partial

import jax
from flax import nnx

from jaxops._layers import norm
from jaxops._layers.batch import Batch
from jaxops._layers.encoder import Request, make_layers
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.post_norm import run_blocks
from jaxops._layers.projections import all_gather
from jaxops._layers.settings import Settings
from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._deberta.convolution import Convolution
from jaxops.models._deberta.layer import DebertaLayer


class Encoder(nnx.Module):
    LayerNorm: norm.LayerNorm | None = None
    conv: Convolution | None = None

    def __init__(self, settings: Settings[DebertaConfig], remat: bool, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.settings = settings
        self.remat = remat
        self.layer = make_layers(
            lambda _, rngs: DebertaLayer(config, **settings.options, rngs=rngs),
            [None] * config.num_hidden_layers,
            rngs,
        )
        if config.relative_attention:
            self.rel_embeddings = settings.embed(2 * config.span, config.hidden_size, rngs)
        if config.norm_rel_ebd == "layer_norm" and not config.is_v1:
            self.LayerNorm = norm.LayerNorm(config.hidden_size, settings)
        if config.has_convolution:
            self.conv = Convolution(settings, rngs)

    def __call__(self, embedded: jax.Array, batch: Batch, request: Request) -> EncoderOutput:
        pattern = Pattern.of(
            batch, request.output_attentions, relative_table=self._relative_table()
        )
        convolve = None
        if self.conv is not None:
            convolve = partial(self.conv, embedded, mask=batch.segments, mode=request.mode)
        return run_blocks(
            self.layer, embedded, pattern, request, remat=self.remat, after_first=convolve
        )

    def freeze(self) -> None:
        for layer in self.layer:
            layer.attention.self.join()
        if (table := self._relative_table()) is not None:
            for layer in self.layer:
                layer.attention.self.freeze_positions(table)

    def _relative_table(self) -> jax.Array | None:
        """None if no layer will read it."""
        if not any(layer.attention.self.needs_table for layer in self.layer):
            return None
        table = all_gather(self.rel_embeddings.embedding[...])
        return (
            table.astype(self.settings.dtype) if self.LayerNorm is None else self.LayerNorm(table)
        )
