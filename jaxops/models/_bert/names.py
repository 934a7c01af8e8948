"""Where a checkpoint of each of BERT's relatives keeps what BERT's tree holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxops._checkpoint.tensors import Checkpoint, ParameterPath, torch_name
from jaxops.models._bert.config import BertConfig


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
_ROBERTA = _Names(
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
    "roberta": _ROBERTA,
    "xlm-roberta": dataclasses.replace(_ROBERTA, architecture="XLMRoberta"),
    "camembert": dataclasses.replace(_ROBERTA, architecture="Camembert"),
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
        _ROBERTA,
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
