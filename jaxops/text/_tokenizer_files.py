"""From a checkpoint's tokenizer files to the definition that `tokenizers` reads."""

from collections.abc import Mapping
from typing import Any

from jaxops._checkpoint.source import parse_json

_BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_MPNET_TOKENS = _BERT_TOKENS | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
# tokenizer_config.json's names for the settings of a BertNormalizer.
_NORMALISING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    return parse_json("tokenizer_config.json", files.get("tokenizer_config.json", b"{}"), dict)


def read_definition(files: Mapping[str, bytes], model_type: str) -> dict[str, Any]:
    """Without any padding or truncation of its own.

    As in transformers, tokenizer_config.json overrules what tokenizer.json says of a few settings.
    """
    settings = read_settings(files)
    if "tokenizer.json" in files:
        definition = parse_json("tokenizer.json", files["tokenizer.json"], dict)
    elif "vocab.txt" in files:
        definition = _word_piece(files, settings, model_type)
    else:
        raise FileNotFoundError(
            f"The checkpoint has no tokenizer.json or vocab.txt, but {list(files) or 'nothing'}. "
            "If it has a SentencePiece model or merges, convert those once with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    normalizer = definition.get("normalizer")
    if normalizer and normalizer.get("type") == "BertNormalizer":
        normalizer |= {ours: settings[n] for n, ours in _NORMALISING.items() if n in settings}
    splitter = definition.get("pre_tokenizer") or {}
    if model_type in ("roberta", "deberta") and splitter.get("type") == "ByteLevel":
        splitter |= {n: bool(settings[n]) for n in ("add_prefix_space",) if n in settings}
    encoder = files.get("sentence_bert_config.json", b"{}")
    lowers = parse_json("sentence_bert_config.json", encoder, dict).get("do_lower_case")
    if lowers or (model_type == "deberta-v2" and settings.get("do_lower_case")):
        steps = [{"type": "Lowercase"}, *filter(None, [normalizer])]
        normalizer = {"type": "Sequence", "normalizers": steps}
    return definition | {"normalizer": normalizer, "padding": None, "truncation": None}


def _word_piece(
    files: Mapping[str, bytes], settings: dict[str, Any], model_type: str
) -> dict[str, Any]:
    # Not splitlines(), which also splits at characters that are words here.
    lines = files["vocab.txt"].decode("utf-8-sig").removesuffix("\n").split("\n")
    vocabulary = {line.removesuffix("\r"): index for index, line in enumerate(lines)}
    special = {}
    for role, usual in (_MPNET_TOKENS if model_type == "mpnet" else _BERT_TOKENS).items():
        stated = settings.get(f"{role}_token") or usual
        special[role] = stated["content"] if isinstance(stated, dict) else stated
    if missing := [
        special[role] for role in ("unk", "cls", "sep") if special[role] not in vocabulary
    ]:
        raise ValueError(f"vocab.txt lacks {', '.join(missing)}, so it may be truncated.")
    added = parse_json("added_tokens.json", files.get("added_tokens.json", b"{}"), dict)
    ids = {token: vocabulary[token] for token in special.values() if token in vocabulary} | added
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    ends: dict[str, Any] = {
        role: [special[role], vocabulary[special[role]]] for role in ("cls", "sep")
    }
    if model_type == "mpnet":
        ends |= {"type": "RobertaProcessing", "trim_offsets": False, "add_prefix_space": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {
                "id": index,
                "content": token,
                "special": token not in added,
                "normalized": token in added,
            }
            | flags
            for token, index in sorted(ids.items(), key=lambda item: item[1])
        ],
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "strip_accents": None}
        | {"handle_chinese_chars": True, "lowercase": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing"} | ends,
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": special["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
