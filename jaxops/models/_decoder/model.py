"""Words, pre-norm blocks with RMSNorm, and a last norm."""

import dataclasses

from flax import nnx

from jaxops._layers import stack
from jaxops._layers.batch import Batch
from jaxops._layers.embeddings import Parts, word_vectors
from jaxops._layers.encoder import EncoderModel, Request, make_layers
from jaxops._layers.fp8_pre_norm import Fp8Block
from jaxops._layers.norm import RMSNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.pre_norm import PreNormBlock, run_blocks
from jaxops._layers.rotary import rotation
from jaxops.models._decoder.config import D


class DecoderModel(EncoderModel[D]):
    """A family supplies `_block`, and may change `_norm` and `_word_scale`."""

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

    def _word_scale(self) -> float:
        return 1

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        patterns = self._patterns(batch, request.output_attentions)
        embedded = word_vectors(self.embed_tokens, batch, self.settings, self._word_scale())
        return run_blocks(self.layers, self.norm, embedded, patterns, request, remat=self.remat)

    def _outline(self, batch: Batch) -> stack.Outline:
        words, patterns = Parts(self.embed_tokens, norm=None), self._patterns(batch)
        return stack.Outline(words, self.layers, patterns, self.norm, self._word_scale())

    def _patterns(self, batch: Batch, output_attentions: bool = False) -> list[Pattern]:
        config = self.config
        shared = Pattern.of(
            batch,
            output_attentions,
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
        return [by_kind[is_local] for is_local in are_local]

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
