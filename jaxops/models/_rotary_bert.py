"""BERT with rotary positions and a gated feed-forward: what Nomic's and GTE's models share.

The parameter tree is BERT's, with `gate_proj` and `up_proj` in each `intermediate`.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
from flax import nnx

from jaxops._checkpoint.config import MAX_COUNT, MAX_VOCABULARY, MAX_WIDTH
from jaxops._checkpoint.fields import flag, fraction, integer
from jaxops._checkpoint.rope import RotaryConfig
from jaxops._checkpoint.tensors import Checkpoint, ParameterPath, as_numpy, torch_name
from jaxops._checkpoint.weights import LazyTensors
from jaxops._layers import heads, stack
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.embeddings import Embeddings
from jaxops._layers.encoder import EncoderModel, Request, make_layers
from jaxops._layers.feed_forward import GatedIntermediate
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.post_norm import PostNormBlock, run_blocks
from jaxops._layers.rotary import rotation
from jaxops._layers.self_attention import SelfAttention

# The heads that the remote code of both families has.
REMOTE_HEADS = (
    *("Model", "ForSequenceClassification", "ForTokenClassification"),
    *("ForMultipleChoice", "ForQuestionAnswering"),
)


@dataclasses.dataclass(frozen=True, init=False)
class RotaryBertConfig(RotaryConfig):  # type: ignore[misc]  # A family adds the other defaults.
    """A config that was written for remote code is turned into transformers' own."""

    _unsupported = (*RotaryConfig._unsupported, "is_decoder", "is_causal")
    # The classes of that code, and the repositories that an `auto_map` may fetch it from.
    _remote_classes: ClassVar[tuple[str, ...]]
    _remote_repositories: ClassVar[tuple[str, ...]]

    type_vocab_size: int = integer(2, 0, MAX_VOCABULARY)
    hidden_size: int = integer(768, 1, MAX_WIDTH)
    num_hidden_layers: int = integer(12, 1, MAX_COUNT)
    num_attention_heads: int = integer(12, 1, MAX_COUNT)
    intermediate_size: int = integer(3072, 1, 4 * MAX_WIDTH)
    layer_norm_eps: float = fraction(1e-12)
    tie_word_embeddings: bool = flag(True)
    attention_probs_dropout_prob: float = fraction(0.0)
    classifier_dropout: float | None = fraction(None)
    initializer_range: float = fraction(0.02)

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    @classmethod
    def _in_native_words(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _overridden(cls, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        return super()._overridden(cls._in_native_words(stored), overrides)

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        return super()._completed(self._in_native_words(given))

    @classmethod
    def _equal_code(cls, fields: Mapping[str, Any]) -> tuple[str, ...]:
        named = re.findall(r"([\w./-]+)--", str(fields.get("auto_map")))
        return cls._remote_classes if {*named} <= {*cls._remote_repositories} else ()

    def _check(self) -> None:
        super()._check()
        if (stated := self._stated("head_dim")) not in (None, self.head_dim):
            raise ValueError(f"head_dim must be hidden_size / num_attention_heads, not {stated!r}.")


# From the parameter tree's words to those of transformers' modules, in order.
_IN_ENCODER = {
    "encoder.layer.": "layers.",
    "attention.self.query": "self_attn.q_proj",
    "attention.self.key": "self_attn.k_proj",
    "attention.self.value": "self_attn.v_proj",
    "attention.output.dense": "self_attn.o_proj",
    "attention.output.LayerNorm": "post_attention_layernorm",
    "intermediate.": "mlp.",
    "output.dense": "mlp.down_proj",
    "output.LayerNorm": "post_mlp_layernorm",
}
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


class RotaryBertCheckpoint(Checkpoint[Any]):
    """Goes by the names of transformers' modules, as adapters do. Published files have others."""

    task_scopes = ("classifier.",)
    # For each part of a published name, the modules that it stands for. Several share its rows.
    published: ClassVar[Mapping[str, tuple[str, ...]]]
    # From the start of a name in BERT's masked LM to this family's, in order.
    in_lm_head: ClassVar[Mapping[str, str]]

    def __init__(self, config: Any, tensors: Mapping[str, Any], prefix: str = "") -> None:
        def share(stored: str, index: int, count: int) -> Any:
            whole = tensors[stored]
            return whole if count == 1 else np.array_split(as_numpy(whole), count)[index]

        readers: dict[str, Callable[[], Any]] = {}
        for stored in filter(lambda name: name.startswith(prefix), tensors):
            names = [f".{stored.removeprefix(prefix)}"]
            for old, modules in self.published.items():
                if f".{old}." in names[0]:
                    names = [x.replace(f".{old}.", f".{new}.") for x in names for new in modules]
            for index, name in enumerate(names):
                readers[prefix + name[1:]] = partial(share, stored, index, len(names))
        super().__init__(config, LazyTensors(readers), prefix)

    def name_of(self, path: ParameterPath) -> str:
        name = torch_name(path)
        for ours, theirs in self.in_lm_head.items():
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        for ours, theirs in _IN_ENCODER.items():
            name = name.replace(ours, theirs)
        is_in_encoder = path[0] in ("bert", "pooler")
        return self.encoder_scope + name.removeprefix("bert.") if is_in_encoder else name

    def is_harmless(self, name: str) -> bool:
        is_unread = ".pooler.dense." in f".{name}" or name.endswith(".inv_freq")
        return is_unread or super().is_harmless(name)


class Model(EncoderModel[Any]):
    _attention: ClassVar[type[SelfAttention]] = SelfAttention
    _feed_forward: ClassVar[type[GatedIntermediate]] = GatedIntermediate

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        def block(_: None, rngs: nnx.Rngs) -> PostNormBlock:
            return PostNormBlock(
                self.settings,
                rngs,
                attention=self._attention,
                feed_forward=self._feed_forward,
                norm=LayerNorm,
            )

        self.remat, kinds = remat, [None] * self.config.num_hidden_layers
        self.embeddings = Embeddings(self.settings, rngs, projects=False)
        self.encoder = nnx.Dict(layer=make_layers(block, kinds, rngs))

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        turns = rotation(batch, self.config.rope)
        pattern = Pattern.of(batch, request.output_attentions, rotation=turns)
        embedded = self.embeddings(batch, request.mode)
        return run_blocks(self.encoder["layer"], embedded, pattern, request, remat=self.remat)

    def _outline(self, batch: Batch) -> stack.Outline:
        parts, blocks = stack.as_built(self.embeddings, Embeddings).parts(), self.encoder["layer"]
        pattern = Pattern.of(batch, rotation=rotation(batch, self.config.rope))
        return stack.Outline(parts, blocks, [pattern] * len(blocks))

    def _freeze(self) -> None:
        for layer in self.encoder["layer"]:
            layer.attention.self.join()


class _Classifier(heads.WithHead[Any]):
    _encoder_name = "bert"

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config, rate = self.config, self.config.classifier_dropout
        self.dropout = nnx.Dropout(config.hidden_dropout_prob if rate is None else rate, rngs=rngs)
        self.classifier = self._scorer(config.num_labels, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, mode.apply(self.dropout, hidden))


class SequenceClassifier(_Classifier, heads.SequenceClassifier[Any]):
    _heads = ("pooler", "classifier")

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.pooler = heads.Pooler(self.settings, rngs)
        super()._build_head(rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return super()._score(self.pooler(hidden), mode)


class TokenClassifier(_Classifier, heads.TokenClassifier[Any]):
    _heads = ("classifier",)


class MaskedLM(heads.MaskedLM[Any]):
    _encoder_name, _heads = "bert", ("cls",)
    # If it is not `hidden_act`.
    _activation: ClassVar[str | None] = None

    def _build_head(self, rngs: nnx.Rngs) -> None:
        options = {"is_tied": self.config.tie_word_embeddings, "activation": self._activation}
        self.cls = nnx.Dict(predictions=heads.Predictions(self.settings, rngs, **options))

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return self.cls["predictions"](hidden, self._encoder.embeddings.word_embeddings)

    def _transform(self, hidden: jax.Array) -> jax.Array:
        return self.cls["predictions"].transform(hidden)
