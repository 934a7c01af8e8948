"""BERT, RoBERTa, XLM-R, CamemBERT, DistilBERT, ELECTRA and MPNet: one post-norm encoder.

All have the parameter tree of transformers' BERT, and differ in their `Variant` and their names.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._checkpoint.config import MAX_COUNT, MAX_POSITION, MAX_VOCABULARY, MAX_WIDTH, Config
from jaxops._checkpoint.fields import flag, fraction, integer, one_of, or_null
from jaxops._checkpoint.tensors import Checkpoint, ParameterPath, torch_name
from jaxops._layers import heads, pooling, stack
from jaxops._layers.activations import ACTIVATIONS, activate
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops._layers.embeddings import Embeddings
from jaxops._layers.encoder import EncoderModel, Request, make_layers
from jaxops._layers.feed_forward import Intermediate
from jaxops._layers.fp8 import Fp8Encoder, Fp8Layer
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.post_norm import PostNormBlock, run_blocks
from jaxops._layers.projections import all_gather, project
from jaxops._layers.self_attention import SelfAttention
from jaxops._layers.settings import Settings
from jaxops.ops._numerics import widen


@dataclasses.dataclass(frozen=True)
class Variant:
    """What a model type does otherwise than BERT."""

    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Its own names for fields, and the fields whose values it never reads from a file.
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    counts_from_padding: bool = False
    has_pooler: bool = True
    drops_after_attention: bool = True
    # The sequence head's. Without a `pre_classifier` it takes the encoder's pooler.
    pre_classifier: str | None = None
    drops_before_head: bool = False
    # The masked-LM head's, if it is not `hidden_act`.
    transform_activation: str | None = None


_ROBERTA = Variant(
    defaults={"pad_token_id": 1},
    counts_from_padding=True,
    pre_classifier="tanh",
    drops_before_head=True,
    transform_activation="gelu",
)
VARIANTS = {
    "bert": Variant(),
    "roberta": dataclasses.replace(_ROBERTA, defaults={"pad_token_id": 1, "vocab_size": 50265}),
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Variant(
        defaults={"num_hidden_layers": 6, "classifier_dropout": 0.2, "qa_dropout": 0.1},
        spellings={
            "hidden_size": "dim",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "intermediate_size": "hidden_dim",
            "hidden_act": "activation",
            "hidden_dropout_prob": "dropout",
            "attention_probs_dropout_prob": "attention_dropout",
            "classifier_dropout": "seq_classif_dropout",
        },
        fixed={"type_vocab_size": 0, "layer_norm_eps": 1e-12},
        has_pooler=False,
        drops_after_attention=False,
        pre_classifier="relu",
    ),
    "electra": Variant(
        defaults={
            "embedding_size": 128,
            "hidden_size": 256,
            "num_attention_heads": 4,
            "intermediate_size": 1024,
        },
        has_pooler=False,
        pre_classifier="gelu",
        drops_before_head=True,
        transform_activation="gelu",
    ),
    "mpnet": dataclasses.replace(
        _ROBERTA,
        defaults={"vocab_size": 30527, "relative_attention_num_buckets": 32},
        fixed={"type_vocab_size": 0, "pad_token_id": 1, "classifier_dropout": None},
    ),
}


@dataclasses.dataclass(frozen=True, init=False)
class BertConfig(Config):
    """Names and defaults are those of transformers. DistilBERT has its own for some."""

    _unsupported = (*Config._unsupported, "is_decoder", "is_causal", "add_cross_attention")
    _aliases = ("hidden_size", "num_hidden_layers", "num_attention_heads")
    _half_dtype = "float16"

    model_type: str = one_of("bert", VARIANTS)

    vocab_size: int = integer(30522, 1, MAX_VOCABULARY)
    type_vocab_size: int = integer(2, 0, MAX_VOCABULARY)
    pad_token_id: int | None = or_null(integer(0, -1, MAX_VOCABULARY))
    max_position_embeddings: int = integer(512, 1, MAX_POSITION)
    position_embedding_type: str | None = or_null(one_of("absolute", ("absolute",)))

    hidden_size: int = integer(768, 1, MAX_WIDTH)
    num_hidden_layers: int = integer(12, 1, MAX_COUNT)
    num_attention_heads: int = integer(12, 1, MAX_COUNT)
    intermediate_size: int = integer(3072, 1, 4 * MAX_WIDTH)
    hidden_act: str = one_of("gelu", ACTIVATIONS)
    layer_norm_eps: float = fraction(1e-12)
    tie_word_embeddings: bool = flag(True)

    hidden_dropout_prob: float = fraction(0.1)
    attention_probs_dropout_prob: float = fraction(0.1)
    classifier_dropout: float | None = fraction(None)
    initializer_range: float = fraction(0.02)

    # ELECTRA's, MPNet's and DistilBERT's.
    embedding_size: int | None = integer(None, 1, MAX_WIDTH)
    relative_attention_num_buckets: int | None = integer(None, 32, MAX_COUNT)
    qa_dropout: float | None = fraction(None)
    sinusoidal_pos_embds: bool | None = flag(None)

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.model_type]

    @property
    def embedding_width(self) -> int:
        return (self.model_type == "electra" and self.embedding_size) or self.hidden_size

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    @property
    def first_position(self) -> int:
        return (self.pad_token_id or 0) + 1 if self.variant.counts_from_padding else 0

    @property
    def longest_text(self) -> int:
        return self.max_position_embeddings - self.first_position

    @classmethod
    def _spellings(cls, model_type: Any) -> dict[str, str]:
        return dict(_variant_of(model_type).spellings)

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        variant = _variant_of(given.get("model_type"))
        if given.get("model_type") != "distilbert":
            given = given | {"qa_dropout": None, "sinusoidal_pos_embds": None}
        return {**variant.defaults, **given, **variant.fixed}

    def _check(self) -> None:
        if self.longest_text < 1:
            raise ValueError(
                f"max_position_embeddings must be above the first position, {self.first_position}, "
                f"which follows pad_token_id, but got {self.max_position_embeddings}."
            )
        super()._check()


def _variant_of(model_type: Any) -> Variant:
    return VARIANTS.get(str(model_type), Variant())


@dataclasses.dataclass(frozen=True)
class _Names:
    architecture: str
    encoder: str
    # From BERT's words to the checkpoint's, in order: in the encoder, and at the start of a head's.
    in_encoder: Mapping[str, str] = dataclasses.field(default_factory=dict)
    heads: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pretraining: tuple[str, ...] = ("cls.predictions.", "cls.seq_relationship.")


_LM = "cls.predictions."
_TWO_STEP_HEAD = {"pre_classifier.": "classifier.dense.", "sequence.": "classifier.out_proj."}
_ROBERTA_NAMES = _Names(
    "Roberta",
    "roberta",
    heads=_TWO_STEP_HEAD
    | {
        f"{_LM}transform.LayerNorm.": "lm_head.layer_norm.",
        f"{_LM}transform.": "lm_head.",
        _LM: "lm_head.",
    },
    pretraining=("lm_head.",),
)
_NAMES = {
    "bert": _Names("Bert", "bert"),
    "roberta": _ROBERTA_NAMES,
    "xlm-roberta": dataclasses.replace(_ROBERTA_NAMES, architecture="XLMRoberta"),
    "camembert": dataclasses.replace(_ROBERTA_NAMES, architecture="Camembert"),
    "distilbert": _Names(
        "DistilBert",
        "distilbert",
        in_encoder={
            "encoder.": "transformer.",
            "self.query": "q_lin",
            "self.key": "k_lin",
            "self.value": "v_lin",
            "attention.output.dense": "attention.out_lin",
            "attention.output.LayerNorm": "sa_layer_norm",
            "intermediate.dense": "ffn.lin1",
            "output.dense": "ffn.lin2",
            "output.LayerNorm": "output_layer_norm",
        },
        heads={
            f"{_LM}transform.dense.": "vocab_transform.",
            f"{_LM}transform.LayerNorm.": "vocab_layer_norm.",
            f"{_LM}decoder.": "vocab_projector.",
            _LM: "vocab_projector.",
        },
        pretraining=("vocab_",),
    ),
    "electra": _Names(
        "Electra",
        "electra",
        heads=_TWO_STEP_HEAD
        | {
            f"{_LM}transform.": "generator_predictions.",
            f"{_LM}decoder.": "generator_lm_head.",
            _LM: "generator_lm_head.",
        },
        pretraining=("generator_", "discriminator_predictions."),
    ),
    "mpnet": dataclasses.replace(
        _ROBERTA_NAMES,
        architecture="MPNet",
        encoder="mpnet",
        in_encoder={
            "self.query": "attn.q",
            "self.key": "attn.k",
            "self.value": "attn.v",
            "attention.output.dense": "attention.attn.o",
            "attention.output.LayerNorm": "attention.LayerNorm",
        },
    ),
}


class BertCheckpoint(Checkpoint[BertConfig]):
    config_class = BertConfig
    task_scopes = ("classifier.", "pre_classifier.", "qa_outputs.")

    def __init__(self, config: BertConfig, tensors: Mapping[str, Any], prefix: str = "") -> None:
        super().__init__(config, tensors, prefix)
        self._names = names = _NAMES[config.model_type]
        self.architecture, self.pretraining_scopes = names.architecture, names.pretraining
        self.encoder_scope = f"{names.encoder}."

    def name_of(self, path: ParameterPath) -> str:
        name = torch_name(path)
        for ours, theirs in self._names.heads.items():
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        for ours, theirs in self._names.in_encoder.items():
            name = name.replace(ours, theirs)
        return self.encoder_scope + name.removeprefix("bert.") if path[0] == "bert" else name

    def is_harmless(self, name: str) -> bool:
        return ".pooler.dense." in f".{name}" or super().is_harmless(name)


class SequenceCheckpoint(BertCheckpoint):
    """Some model types give the last projection another name in this head than in the others."""

    def name_of(self, path: ParameterPath) -> str:
        is_renamed = path[0] == "classifier" and "sequence." in self._names.heads
        return super().name_of(("sequence", *path[1:]) if is_renamed else path)


class BertModel(EncoderModel[BertConfig]):
    _checkpoint_class = BertCheckpoint
    embeddings_project: nnx.Linear | None = None

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        settings, config = self.settings, self.config
        self.embeddings = Embeddings(settings, rngs, projects=False)
        if config.sinusoidal_pos_embds and (table := self.embeddings.position_embeddings):
            # As in transformers, the table only starts so: it is trained and saved like any other.
            sinusoids = _sinusoids(config.max_position_embeddings, config.hidden_size)
            table.embedding.set_value(jnp.asarray(sinusoids, settings.param_dtype))
        if config.embedding_width != config.hidden_size:
            self.embeddings_project = settings.linear(
                config.embedding_width, config.hidden_size, rngs
            )
        self.encoder: Any = Encoder(settings, remat, rngs)

    @classmethod
    def _class_for(cls, config: BertConfig, checkpoint: Checkpoint[BertConfig] | None) -> Any:
        is_stored = checkpoint is None or ("pooler", "dense", "kernel") in checkpoint
        return PooledBertModel if config.variant.has_pooler and is_stored else BertModel

    def _encode(self, batch: Batch, request: Request) -> EncoderOutput:
        hidden = self.embeddings(batch, request.mode)
        if self.embeddings_project is not None:
            hidden = project(self.embeddings_project, hidden)
        return self.encoder(hidden, batch, request)

    def _outline(self, batch: Batch) -> stack.Outline:
        parts = stack.as_built(self.embeddings, Embeddings).parts()
        encoder = stack.as_built(self.encoder, Encoder)
        patterns = [Pattern.of(batch, distance_bias=encoder.distance_bias())] * len(encoder.layer)
        projection = parts.projection or self.embeddings_project
        return stack.Outline(parts._replace(projection=projection), encoder.layer, patterns)

    def _freeze(self) -> None:
        for layer in self.encoder.layer:
            layer.attention.self.join()

    def _use_fp8(self) -> None:
        distance_bias = self.encoder.distance_bias()
        bias = {} if distance_bias is None else {"distance_bias": distance_bias}
        # With MPNet's first layer in FP8, one text in a thousand fell below a cosine of 0.99.
        layers = self.encoder.layer[self.config.model_type == "mpnet" :]
        self.encoder = Fp8Encoder(self.encoder, (Fp8Layer(x, bias) for x in layers))


class PooledBertModel(BertModel):
    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        super()._build(remat, rngs)
        self.pooler = heads.Pooler(self.settings, rngs)

    def _with_summary(self, output: EncoderOutput, batch: Batch) -> EncoderOutput:
        summary = self.pooler(pooling.first(output.last_hidden_state, batch))
        return dataclasses.replace(output, pooler_output=summary[:, 0])


class Encoder(nnx.Module):
    relative_attention_bias: nnx.Embed | None = None

    def __init__(self, settings: Settings[BertConfig], remat: bool, rngs: nnx.Rngs) -> None:
        config = settings.config
        block = partial(
            PostNormBlock,
            settings,
            attention=SelfAttention,
            feed_forward=Intermediate,
            norm=LayerNorm,
            drops_after_attention=config.variant.drops_after_attention,
        )
        self.remat = remat
        self.layer = make_layers(
            lambda _, rngs: block(rngs), [None] * config.num_hidden_layers, rngs
        )
        if config.model_type == "mpnet":
            buckets = config.relative_attention_num_buckets or _BUCKETS.max() + 1
            self.relative_attention_bias = settings.embed(buckets, config.num_attention_heads, rngs)

    def distance_bias(self) -> jax.Array | None:
        table = self.relative_attention_bias
        return None if table is None else widen(all_gather(table.embedding[...]))[_BUCKETS].T

    def __call__(self, embedded: jax.Array, batch: Batch, request: Request) -> EncoderOutput:
        pattern = Pattern.of(batch, request.output_attentions, distance_bias=self.distance_bias())
        return run_blocks(self.layer, embedded, pattern, request, remat=self.remat)


def _sinusoids(rows: int, width: int) -> np.ndarray:
    """Sines in the even channels and cosines in the odd ones, at falling frequencies."""
    channels = np.arange(width)
    angles = np.arange(rows)[:, None] / 10000 ** (channels // 2 * 2 / width)
    return np.where(channels % 2, np.cos(angles), np.sin(angles))


def _mpnet_buckets(most: int = 128) -> np.ndarray:
    """For each distance. From 8 on there are two buckets to a doubling, here in exact integers."""
    distances = range(-most, most + 1)
    sizes = (abs(r) if abs(r) < 8 else min(15, 7 + (r * r // 64).bit_length()) for r in distances)
    return np.array([16 * (r < 0) + size for r, size in zip(distances, sizes, strict=True)])


_BUCKETS = _mpnet_buckets()


class _OnBert(heads.WithHead[BertConfig]):
    _checkpoint_class = BertCheckpoint
    _encoder_name = "bert"
    _encoder_class = BertModel
    bert: Any

    def _dropout(self, rate: float | None, rngs: nnx.Rngs) -> nnx.Dropout:
        return nnx.Dropout(self.config.hidden_dropout_prob if rate is None else rate, rngs=rngs)


class BertForSequenceClassification(_OnBert, heads.SequenceClassifier[BertConfig]):
    _checkpoint_class = SequenceCheckpoint
    _heads: ClassVar[tuple[str, ...]] = ("pre_classifier", "classifier")

    @classmethod
    def _class_for(cls, config: BertConfig, checkpoint: Checkpoint[BertConfig] | None) -> Any:
        return (
            BertForSequenceClassification if config.variant.pre_classifier else PooledBertClassifier
        )

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        if config.variant.pre_classifier:
            self.pre_classifier = self.settings.linear(config.hidden_size, config.hidden_size, rngs)
        self.dropout = self._dropout(config.classifier_dropout, rngs)
        self.classifier = self._scorer(config.num_labels, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(
            self.classifier, mode.apply(self.dropout, self._summary(hidden, mode))
        )

    def _summary(self, first: jax.Array, mode: DropoutMode) -> jax.Array:
        variant = self.config.variant
        if variant.drops_before_head:
            first = mode.apply(self.dropout, first)
        return activate(str(variant.pre_classifier), project(self.pre_classifier, first))


class PooledBertClassifier(BertForSequenceClassification):
    """BERT itself has the head's first projection in its encoder."""

    _encoder_class = PooledBertModel
    _heads = ("bert.pooler", "classifier")

    def _summary(self, first: jax.Array, mode: DropoutMode) -> jax.Array:
        return self.bert.pooler(first)


class BertForTokenClassification(_OnBert, heads.TokenClassifier[BertConfig]):
    _heads = ("classifier",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        # DistilBERT's rate for classifiers is that of sequences alone.
        rate = None if config.model_type == "distilbert" else config.classifier_dropout
        self.dropout = self._dropout(rate, rngs)
        self.classifier = self._scorer(config.num_labels, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.classifier, mode.apply(self.dropout, hidden))


class BertForQuestionAnswering(_OnBert, heads.SpanScorer[BertConfig]):
    _heads = ("qa_outputs",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        self.dropout = self._dropout(self.config.qa_dropout or 0.0, rngs)
        self.qa_outputs = self._scorer(2, rngs)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return heads.logits_of(self.qa_outputs, mode.apply(self.dropout, hidden))


class BertForMaskedLM(_OnBert, heads.MaskedLM[BertConfig]):
    _heads = ("cls",)

    def _build_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        predictions = heads.Predictions(
            self.settings,
            rngs,
            is_tied=config.tie_word_embeddings,
            activation=config.variant.transform_activation,
        )
        self.cls = nnx.Dict(predictions=predictions)

    def _score(self, hidden: jax.Array, mode: DropoutMode) -> jax.Array:
        return self.cls["predictions"](hidden, self.bert.embeddings.word_embeddings)

    def _transform(self, hidden: jax.Array) -> jax.Array:
        return self.cls["predictions"].transform(hidden)


MODELS = (
    BertModel,
    BertForSequenceClassification,
    BertForTokenClassification,
    BertForQuestionAnswering,
    BertForMaskedLM,
)
