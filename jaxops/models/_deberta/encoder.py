"""The stack of layers, and the table of relative positions that they share."""

import jax
from flax import nnx

from jaxops.models._deberta.convolution import Convolution
from jaxops.models._deberta.layer import DebertaLayer
from jaxops.models._layers import norm
from jaxops.models._layers.dropout import DropoutMode
from jaxops.models._layers.outputs import EncoderOutput
from jaxops.models._layers.projections import whole
from jaxops.models._layers.remat import rematerialised
from jaxops.models._layers.settings import Settings


class Encoder(nnx.Module):
    LayerNorm: norm.LayerNorm | None = None
    conv: Convolution | None = None

    def __init__(self, settings: Settings, remat: bool, rngs: nnx.Rngs) -> None:
        config = settings.config
        self.settings = settings
        self.remat = remat
        self.layer = nnx.List(
            DebertaLayer(
                config,
                dtype=settings.dtype,
                param_dtype=settings.param_dtype,
                implementation=settings.implementation,
                rngs=rngs,
            )
            for _ in range(config.num_hidden_layers)
        )
        if config.relative_attention:
            self.rel_embeddings = settings.embed(2 * config.span, config.hidden_size, rngs)
        if config.norm_rel_ebd == "layer_norm" and not config.is_v1:
            self.LayerNorm = norm.LayerNorm(config.hidden_size, settings)
        if config.has_convolution:
            self.conv = Convolution(settings, rngs)

    def __call__(
        self,
        embedded: jax.Array,
        mask: jax.Array | None,
        mode: DropoutMode,
        output_hidden_states: bool,
        output_attentions: bool,
    ) -> EncoderOutput:
        table = self._relative_table()

        def run(
            layer: DebertaLayer, rngs: nnx.Rngs | None, hidden: jax.Array
        ) -> tuple[jax.Array, jax.Array | None]:
            result = layer(
                hidden,
                table,
                mask,
                output_attentions=output_attentions,
                deterministic=mode.deterministic,
                rngs=rngs,
            )
            return result if output_attentions else (result, None)

        states, attentions = [embedded], []
        for index, layer in enumerate(self.layer):
            if self.remat:
                hidden, weights = rematerialised(run, (layer, mode.rngs), states[-1])
            else:
                hidden, weights = run(layer, mode.rngs, states[-1])
            if index == 0 and self.conv is not None:
                hidden = self.conv(embedded, hidden, mask, mode)
            states.append(hidden)
            attentions.append(weights)
        return EncoderOutput(
            states[-1],
            hidden_states=tuple(states) if output_hidden_states else None,
            attentions=tuple(attentions) if output_attentions else None,
        )

    def freeze(self) -> None:
        """Does now whatever inference can do once for all calls."""
        table = self._relative_table()
        for layer in self.layer:
            layer.attention.self.join_projections()
            if table is not None:
                layer.attention.self.freeze_positions(table)

    def _relative_table(self) -> jax.Array | None:
        """None if no layer will read it."""
        if not any(layer.attention.self.needs_table for layer in self.layer):
            return None
        table = whole(self.rel_embeddings.embedding[...])
        return (
            table.astype(self.settings.dtype) if self.LayerNorm is None else self.LayerNorm(table)
        )
