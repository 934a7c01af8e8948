"""Words, pre-norm blocks with RMSNorm, and a last norm."""

import dataclasses

import jax
from flax import nnx

from jaxops._layers.batch import Batch
from jaxops._layers.embeddings import word_vectors
from jaxops._layers.encoder import EncoderModel, Request, make_layers
from jaxops._layers.fp8_pre_norm import Fp8Block
from jaxops._layers.norm import RMSNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.pre_norm import PreNormBlock, run_blocks
from jaxops._layers.rotary import rotation
from jaxops.models._decoder.config import D


class DecoderModel(EncoderModel[D]):
    """A family supplies `_block`, and may change `_norm` and `_embed`."""

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        self.remat = remat
        self.embed_tokens = self.settings.words(rngs)
        alike = [None] * self.config.num_hidden_layers
        self.layers = make_layers(lambda _, rngs: self._block(rngs), alike, rngs)
        self.norm = self._norm()

    def _block(self, rngs: nnx.Rngs) -> PreNormBlock:
        raise NotImplementedError

    def _norm(self) -> RMSNorm:
        return RMSNorm(self.config.hidden_size, self.settings)

    def _embed(self, batch: Batch) -> jax.Array:
        return word_vectors(self.embed_tokens, batch, self.settings)

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        config = self.config
        shared = Pattern.of(
            batch,
            request.output_attentions,
            is_causal=not config.is_bidirectional,
            scale=config.score_scale,
        )
        are_local = [config.is_local(index) for index in range(len(self.layers))]
        by_kind = {
            is_local: dataclasses.replace(
                shared,
                rotation=rotation(batch, config.rope_of(is_local=is_local)),
                window=config.window if is_local else None,
            )
            for is_local in set(are_local)
        }
        patterns = [by_kind[is_local] for is_local in are_local]
        return run_blocks(
            self.layers, self.norm, self._embed(batch), patterns, request, remat=self.remat
        )

    def _freeze(self) -> None:
        """Nothing is joined or folded: loading a large model would then hold its weights twice."""
        for layer in self.layers:
            layer.freeze()

    def _use_fp8(self) -> None:
        if not self.config._suits_fp8:
            raise ValueError(
                f'precision="fp8" is not supported for {self.config.model_type}, since its '
                "accuracy has not been measured on published weights. Use bfloat16."
            )
        self.layers = nnx.List(Fp8Block(layer, self.settings) for layer in self.layers)
