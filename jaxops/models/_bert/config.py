"""The architecture of BERT and its relatives, as a config.json states it, and how they differ."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxops._checkpoint.config import (
    MAX_COUNT,
    MAX_POSITION,
    MAX_VOCABULARY,
    MAX_WIDTH,
    Config,
)
from jaxops._checkpoint.fields import flag, fraction, integer, one_of, or_null
from jaxops._layers.activations import ACTIVATIONS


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
    """Names and defaults are those of transformers. DistilBERT's own names work too."""

    _unsupported = (*Config._unsupported, "is_decoder", "is_causal", "add_cross_attention")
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
