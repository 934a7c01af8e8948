"""ModernBERT: pre-norm, with rotated queries and keys, windows and a gated feed-forward.

Attributes carry transformers' module names, so a checkpoint has those of the parameter tree.
"""

import dataclasses
import numbers
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
from flax import nnx

from jaxops._checkpoint.config import MAX_COUNT, MAX_POSITION, MAX_VOCABULARY, MAX_WIDTH, Config
from jaxops._checkpoint.fields import flag, fraction, integer, list_of, one_of, or_null, positive
from jaxops._checkpoint.rope import Rope
from jaxops._checkpoint.tensors import Checkpoint, ParameterPath, torch_name
from jaxops._layers import heads, pooling, stack
from jaxops._layers.activations import ACTIVATIONS, activate
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.embeddings import Parts, embed
from jaxops._layers.encoder import EncoderModel, Request, make_layers
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.pre_norm import GatedFeedForward, PreNormBlock, RotaryAttention, run_blocks
from jaxops._layers.projections import project
from jaxops._layers.rotary import rotation
from jaxops._layers.selection import Pick
from jaxops._layers.settings import Settings

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_BASES = {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}


@dataclasses.dataclass(frozen=True, init=False)
class ModernBertConfig(Config):
    """Names and defaults are those of transformers. `rope_parameters` becomes the two thetas."""

    _unsupported = (*Config._unsupported, "is_causal")

    model_type: str = one_of("modernbert", ("modernbert",))

    vocab_size: int = integer(50368, 1, MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(50283, -1, MAX_VOCABULARY))
    max_position_embeddings: int = integer(8192, 1, MAX_POSITION)

    hidden_size: int = integer(768, 1, MAX_WIDTH)
    num_hidden_layers: int = integer(22, 1, MAX_COUNT)
    num_attention_heads: int = integer(12, 1, MAX_COUNT)
    intermediate_size: int = integer(1152, 1, 4 * MAX_WIDTH)
    hidden_act: str = one_of("gelu", ACTIVATIONS)
    layer_norm_eps: float = fraction(1e-5)
    norm_bias: bool = flag(False)
    attention_bias: bool = flag(False)
    mlp_bias: bool = flag(False)

    layer_types: tuple[str, ...] | None = list_of(_BASES)
    global_attn_every_n_layers: int = integer(3, 1, MAX_COUNT)
    local_attention: int = integer(128, -1, MAX_POSITION)
    global_rope_theta: float = positive(160000.0)
    local_rope_theta: float = positive(10000.0)

    classifier_pooling: str = one_of("cls", ("cls", "mean"))
    classifier_activation: str = one_of("gelu", ACTIVATIONS)
    classifier_bias: bool = flag(False)
    decoder_bias: bool = flag(True)
    tie_word_embeddings: bool = flag(True)

    hidden_dropout_prob: float = fraction(0.0)
    attention_probs_dropout_prob: float = fraction(0.0)
    mlp_dropout: float = fraction(0.0)
    classifier_dropout: float = fraction(0.0)
    initializer_range: float = fraction(0.02)
    initializer_cutoff_factor: float | None = or_null(positive(2.0))

    def is_global(self, layer: int) -> bool:
        if self.layer_types is None:
            return layer % self.global_attn_every_n_layers == 0
        return self.layer_types[layer] == _GLOBAL

    @classmethod
    def _overridden(cls, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """A keyword displaces the stored field that says the same in another way."""
        kept = dict(stored)
        if "global_attn_every_n_layers" in overrides:
            kept.pop("layer_types", None)
        if "local_attention" in overrides:
            kept.pop("sliding_window", None)
        if overrides.keys() & _BASES.values():
            kept = _with_thetas(kept)
        return super()._overridden(kept, overrides)

    @classmethod
    def _spellings(cls, model_type: Any) -> dict[str, str]:
        return {
            "hidden_act": "hidden_activation",
            "layer_norm_eps": "norm_eps",
            "hidden_dropout_prob": "embedding_dropout",
            "attention_probs_dropout_prob": "attention_dropout",
        }

    @classmethod
    def _known_names(cls) -> set[str]:
        return super()._known_names() | {"rope_parameters", "rope_scaling", "sliding_window"}

    def _initializer(self, deviation: float) -> jax.nn.initializers.Initializer:
        cutoff = self.initializer_cutoff_factor or 3
        return jax.nn.initializers.truncated_normal(deviation, lower=-cutoff, upper=cutoff)

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        given = _with_thetas(given)
        if (window := given.pop("sliding_window", None)) is not None:
            if not isinstance(window, numbers.Integral):
                raise ValueError(f"sliding_window must be an integer, but got {window!r}.")
            given["local_attention"] = 2 * window
        types, layers = given.get("layer_types"), given.get("num_hidden_layers")
        if isinstance(types, list | tuple) and isinstance(layers, numbers.Integral):
            # Fewer layers may be asked for than were stored.
            given["layer_types"] = types[: int(layers)]
        return given

    def _check(self) -> None:
        super()._check()
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types must have num_hidden_layers = {self.num_hidden_layers} entries, "
                f"but has {len(self.layer_types)}."
            )
        if self.local_attention < 0 and not all(map(self.is_global, range(self.num_hidden_layers))):
            raise ValueError("local_attention must be at least 0, since some layers have a window.")
        if (stated := self.to_dict().get("head_dim")) and stated != self.head_dim:
            raise ValueError(
                f"head_dim must be hidden_size / num_attention_heads = {self.head_dim}, "
                f"but got {stated!r}."
            )
        if self.head_dim % 2:
            raise ValueError(
                f"hidden_size / num_attention_heads must be even, but is {self.head_dim}."
            )


def _with_thetas(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The two thetas alone. As in transformers, `rope_scaling` wins, and then `rope_parameters`."""
    fields = dict(fields)
    by_type, scaling = fields.pop("rope_parameters", None) or {}, fields.pop("rope_scaling", None)
    if not isinstance(by_type, dict) or by_type.keys() - _BASES.keys():
        raise ValueError(f"rope_parameters must be by layer type, but got {by_type!r}.")
    for rope in filter(None, (*by_type.values(), scaling)):
        kind = isinstance(rope, dict) and rope.get("rope_type", rope.get("type", "default"))
        if kind != "default":
            raise ValueError(f'rope_type must be "default", but got {rope!r}.')
    for layer_type, base in _BASES.items():
        if "rope_theta" in (rope := (by_type.get(layer_type) or {}) | (scaling or {})):
            fields[base] = rope["rope_theta"]
    return fields


class ModernBertCheckpoint(Checkpoint[ModernBertConfig]):
    config_class = ModernBertConfig
    words = ("embeddings", "tok_embeddings", "embedding")
    decoder, decoder_bias = ("decoder",), ("decoder", "bias")
    layers, layer_norm = ("layers",), ("mlp_norm",)
    lora_targets = ("Wqkv",)

    architecture = "ModernBert"
    encoder_scope = "model."
    task_scopes = ("classifier.",)
    pretraining_scopes = ("head.", "decoder.")

    def name_of(self, path: ParameterPath) -> str:
        return torch_name(path)


class ModernBertModel(EncoderModel[ModernBertConfig]):
    _checkpoint_class = ModernBertCheckpoint

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        settings = self.settings
        self.remat = remat
        self.embeddings = Embeddings(settings, rngs)
        are_first = [index == 0 for index in range(self.config.num_hidden_layers)]
        self.layers = make_layers(self._block, are_first, rngs)
        self.final_norm = norm(settings)

    def _block(self, is_first: bool, rngs: nnx.Rngs) -> PreNormBlock:
        settings, config, start = self.settings, self.config, output_initializer(self.config)
        return PreNormBlock(
            attention=RotaryAttention(
                settings, rngs, use_bias=config.attention_bias, output_init=start
            ),
            feed_forward=GatedFeedForward(
                settings,
                rngs,
                use_bias=config.mlp_bias,
                output_init=start,
                dropout_rate=config.mlp_dropout,
            ),
            norm=partial(norm, settings),
            input_is_normed=is_first,
        )

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        patterns = self._patterns(batch, request.output_attentions)
        embedded = self.embeddings(batch, request.mode)
        return run_blocks(
            self.layers, self.final_norm, embedded, patterns, request, remat=self.remat
        )

    def _outline(self, batch: Batch) -> stack.Outline:
        parts = stack.as_built(self.embeddings, Embeddings).parts()
        return stack.Outline(parts, self.layers, self._patterns(batch), self.final_norm)

    def _patterns(self, batch: Batch, output_attentions: bool = False) -> list[Pattern]:
        config, shared = self.config, Pattern.of(batch, output_attentions)

        def pattern(base: float, window: int | None) -> Pattern:
            turns = rotation(batch, Rope.plain(base, config.head_dim))
            return dataclasses.replace(shared, rotation=turns, window=window)

        by_kind = {
            True: pattern(config.global_rope_theta, None),
            False: pattern(config.local_rope_theta, config.local_attention // 2),
        }
        return [by_kind[config.is_global(index)] for index in range(len(self.layers))]

    def _freeze(self) -> None:
        pass

    def _use_fp8(self) -> None:
        raise ValueError(
            'precision="fp8" does not suit modernbert, whose activations lie far outside that '
            "range. Use bfloat16."
        )


class Embeddings(nnx.Module):
    def __init__(self, settings: Settings[ModernBertConfig], rngs: nnx.Rngs) -> None:
        self.tok_embeddings = settings.words(rngs)
        self.norm = norm(settings)
        self.drop = nnx.Dropout(settings.config.hidden_dropout_prob, rngs=rngs)

    def __call__(self, batch: Batch, mode: DropoutMode) -> jax.Array:
        return mode.apply(self.drop, embed(self.parts(), batch))

    def parts(self) -> Parts:
        return Parts(self.tok_embeddings, self.norm)


def norm(settings: Settings[ModernBertConfig]) -> LayerNorm:
    return LayerNorm(settings.config.hidden_size, settings, use_bias=settings.config.norm_bias)


def output_initializer(config: ModernBertConfig) -> nnx.Initializer:
    """An output projection starts smaller, the more of them add to the residual stream."""
    return config._initializer(config.initializer_range / (2 * config.num_hidden_layers) ** 0.5)


class _OnModernBert(heads.WithHead[ModernBertConfig]):
    _checkpoint_class = ModernBertCheckpoint
    _encoder_name = "model"
    _encoder_class = ModernBertModel
    model: ModernBertModel


class _Classifier(_OnModernBert):
    _heads = ("head", "classifier")

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        self.head = Head(self.settings, rngs)
        self.drop = nnx.Dropout(config.classifier_dropout, rngs=rngs)
        start = config._initializer(config.hidden_size**-0.5)
        self.classifier = self._scorer(config.num_labels, rngs, kernel_init=start)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, mode.apply(self.drop, self.head(hidden)))


class ModernBertForSequenceClassification(_Classifier, heads.SequenceClassifier[ModernBertConfig]):
    @property
    def _pick(self) -> Pick | None:
        return pooling.first if self.config.classifier_pooling == "cls" else None


class ModernBertForTokenClassification(_Classifier, heads.TokenClassifier[ModernBertConfig]):
    pass


class ModernBertForQuestionAnswering(_Classifier, heads.SpanScorer[ModernBertConfig]):
    pass


class ModernBertForMaskedLM(_OnModernBert, heads.MaskedLM[ModernBertConfig]):
    _heads = ("head", "decoder")
    decoder: nnx.Module

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        self.head = Head(self.settings, rngs)
        if config.tie_word_embeddings:
            self.decoder = heads.TiedDecoder(self.settings, use_bias=config.decoder_bias)
        else:
            self.decoder = self._scorer(
                config.vocab_size,
                rngs,
                use_bias=config.decoder_bias,
                kernel_init=output_initializer(config),
            )

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        if isinstance(self.decoder, heads.TiedDecoder):
            return self.decoder(self.head(hidden), self.model.embeddings.tok_embeddings)
        return heads.logits_of(self.decoder, self.head(hidden))

    def _transform(self, hidden: jax.Array) -> jax.Array:
        return self.head(hidden)


class Head(nnx.Module):
    def __init__(self, settings: Settings[ModernBertConfig], rngs: nnx.Rngs) -> None:
        config = settings.config
        self.activation = config.classifier_activation
        width, start = config.hidden_size, output_initializer(config)
        self.dense = settings.linear(
            width, width, rngs, use_bias=config.classifier_bias, kernel_init=start
        )
        self.norm = norm(settings)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return self.norm(activate(self.activation, project(self.dense, hidden)))


MODELS = (
    ModernBertModel,
    ModernBertForSequenceClassification,
    ModernBertForTokenClassification,
    ModernBertForQuestionAnswering,
    ModernBertForMaskedLM,
)
