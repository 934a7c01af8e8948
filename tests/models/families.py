"""A tiny random checkpoint of each family and head, made by transformers."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest

import jaxops.models

_SIZES = {"vocab_size": 30, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_BERT = _SIZES | {"intermediate_size": 24, "max_position_embeddings": 24}
_ROBERTA = _BERT | {"max_position_embeddings": 26, "type_vocab_size": 1, "hidden_act": "relu"}
_DEBERTA = _BERT | {
    "relative_attention": True,
    "pos_att_type": ["c2p", "p2c"],
    "pooler_hidden_size": 64,
}
_MODERN = _BERT | {"num_hidden_layers": 2, "local_attention": 6, "pad_token_id": 0}
_MODERN |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2)
_DECODER = _BERT | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
_DECODER |= {"bos_token_id": 2, "eos_token_id": 2}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_TWO_KINDS = {"num_hidden_layers": 2, "sliding_window": 7}
# Those with Llama's block.
DECODERS = {
    "llama": _DECODER | _BIASES,
    "mistral": _DECODER | {"sliding_window": 5},
    "qwen2": _DECODER | _TWO_KINDS | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": _DECODER | {"head_dim": 32, "tie_word_embeddings": True},
    "eurobert": _DECODER | {"mask_token_id": 1},
    "gemma3_text": _DECODER
    | _TWO_KINDS
    | {"sliding_window_pattern": 2, "use_bidirectional_attention": True}
    | {"head_dim": 8, "num_key_value_heads": 1, "query_pre_attn_scalar": 12},
}
ROTARY_BERTS = {"nomic_bert": _BERT, "gte": _BERT}
FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": _SIZES | {"hidden_dim": 24, "max_position_embeddings": 24},
    "electra": _BERT | {"embedding_size": 16, "hidden_act": "silu"},
    "mpnet": _BERT | {"max_position_embeddings": 26},
    "modernbert": _MODERN,
    "modernbert with biases": _MODERN
    | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
    | {"classifier_pooling": "mean", "tie_word_embeddings": False, "hidden_activation": "silu"},
    "deberta": _DEBERTA,
    "deberta-v2": _DEBERTA | {"position_buckets": 6, "share_att_key": True},
    **ROTARY_BERTS,
    **DECODERS,
}
LONGEST = 24
HEADS = (
    "",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMaskedLM",
)
# Id 1 is RoBERTa's padding, and 0 BERT's.
IDS = np.random.default_rng(0).integers(2, 30, (3, LONGEST))
MASK = np.array([[1] * 24, [1] * 9 + [0] * 15, [0] * 7 + [1] * 17])

_HEADS_THEY_LACK = dict.fromkeys(DECODERS, ("ForMaskedLM",)) | {
    **dict.fromkeys(("eurobert", *ROTARY_BERTS), ("ForQuestionAnswering",)),
    "gemma3_text": ("ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"),
}
# The decoders share a block, so without --full only Qwen3 takes every test, and each of the others
# is compared in the heads that tell it apart. So it is with GTE and Nomic.
_QUICK = {
    ("gte",),
    ("gte", "ForSequenceClassification"),
    ("gte", "ForMaskedLM"),
    ("nomic_bert", "ForTokenClassification"),
    ("qwen3",),
    ("qwen3", "ForSequenceClassification"),
    ("qwen2", "ForQuestionAnswering"),
    ("llama", "ForTokenClassification"),
    ("gemma3_text", "ForSequenceClassification"),
    ("eurobert", "ForSequenceClassification"),
    ("eurobert", "ForMaskedLM"),
}
# The others differ from one of these in their names alone.
KINDS = ("bert", "mpnet", "modernbert", "deberta-v2")


def heads_of(family):
    return [head for head in HEADS if head not in _HEADS_THEY_LACK.get(family, ())]


def language_model(family):
    return "ForMaskedLM" if "ForMaskedLM" in heads_of(family) else "ForCausalLM"


def _case(family, *heads):
    is_full = family in DECODERS | ROTARY_BERTS and (family, *heads) not in _QUICK
    if family not in (*DECODERS, *ROTARY_BERTS, *KINDS):
        is_full = heads not in ((), ("ForSequenceClassification",), ("ForMaskedLM",))
    name = "-".join(filter(None, (*heads, family)))
    return pytest.param(family, *heads, marks=[pytest.mark.full] * is_full, id=name)


every_family = pytest.mark.parametrize("family", [_case(family) for family in FAMILIES])
each_kind = pytest.mark.parametrize(
    "family", [*KINDS, pytest.param("qwen3", marks=pytest.mark.full)]
)
every_family_and_head = pytest.mark.parametrize(
    ("family", "head"), [_case(family, head) for family in FAMILIES for head in heads_of(family)]
)

_scratch = tempfile.TemporaryDirectory()


def auto(head, library=jaxops.models):
    return getattr(library, f"AutoModel{head}")


@functools.cache
def saved(family, head="", **fields):
    """transformers' model, with no parameter 0 or 1, and the folder that it saved."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    labels = {"num_labels": 3} if "Classification" in head else {}
    config = transformers.AutoConfig.for_model(
        family.split()[0], **FAMILIES[family] | labels | fields
    )
    torch.manual_seed(0)
    model = auto(head, transformers).from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        is_scale = name.lower().endswith("norm.weight") and family != "gemma3_text"
        torch.nn.init.normal_(parameter, float(is_scale), 0.2)
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    model.save_pretrained(folder)
    return model, folder


def load(family, head="", **options):
    return auto(head).from_pretrained(saved(family, head)[1], **{"implementation": "xla"} | options)


def in_torch(model, ids, mask=None, types=None, **options):
    torch = pytest.importorskip("torch")
    mask = np.ones_like(ids) if mask is None else mask
    # transformers finds RoBERTa's padding by its id.
    given = {"input_ids": np.where(mask, ids, model.config.pad_token_id), "attention_mask": mask}
    if types is not None and getattr(model.config, "type_vocab_size", 0) > 1:
        given["token_type_ids"] = types
    return model(**{name: torch.tensor(x) for name, x in given.items()}, **options)
