"""What each of transformers' tokenizer classes makes of a tokenizer.json.

Most take only its vocabulary, and build the other steps from tokenizer_config.json's settings.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxops.text._tokenizer_steps import QWEN_WORDS, SPACE_MARK, Step, model_kind, steps_of

Settings = Mapping[str, Any]


class TokenizerClass(NamedTuple):
    # The kind of model whose vocabulary it reads.
    model: str
    # The parts of tokenizer.json that it replaces, given that file and the settings.
    parts: Callable[[Step, Settings], Step]
    # Its default settings.
    defaults: Settings
    # The special tokens of a text and of a pair, by role. Without these, the file's are used.
    frames: tuple[str, str] | None = None


def _word_piece(file: Step, settings: Settings) -> Step:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": file["model"]["vocab"],
            "unk_token": str(settings["unk_token"]),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _byte_level(file: Step, settings: Settings) -> Step:
    return {"normalizer": None, "pre_tokenizer": _bytes(settings), "model": _bpe(file)}


def _qwen(file: Step, settings: Settings) -> Step:
    splitters = [_split({"Regex": QWEN_WORDS}, "Isolated"), _bytes(settings) | {"use_regex": False}]
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": _bpe(file),
    }


def _llama(file: Step, settings: Settings) -> Step:
    scheme = "always" if settings.get("legacy") else "first"
    marks = _metaspace("never" if settings.get("add_prefix_space") is False else scheme)
    return {
        "normalizer": None,
        "pre_tokenizer": marks | {"split": False},
        "model": _bpe(file, fuse_unk=True, byte_fallback=True),
    }


def _gemma(file: Step, settings: Settings) -> Step:
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
        "pre_tokenizer": None,
        "model": _bpe(
            file, fuse_unk=True, byte_fallback=True, unk_token=str(settings["unk_token"])
        ),
    }


def _xlm_roberta(file: Step, settings: Settings, unknown: int = 3) -> Step:
    marks = _metaspace("always" if settings.get("add_prefix_space", True) else "never")
    splitters = [{"type": "WhitespaceSplit"}, marks]
    return {
        "normalizer": _character_map(file),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": _unigram(file, unknown),
    }


def _camembert(file: Step, settings: Settings) -> Step:
    pieces, unknown = [piece for piece, _ in file["model"]["vocab"]], str(settings["unk_token"])
    return _xlm_roberta(file, settings, pieces.index(unknown) if unknown in pieces else 0)


def _deberta_v2(file: Step, settings: Settings) -> Step:
    def to_one_space(pattern: str) -> Step:
        return {"type": "Replace", "pattern": {"Regex": pattern}, "content": " "}

    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    normalizers: list[Step] = [{"type": "Lowercase"}] if settings.get("do_lower_case") else []
    if character_map := _character_map(file):
        normalizers += [character_map, strip, to_one_space(" {2,}")]
    else:
        normalizers += [to_one_space(r"\s{2,}|[\n\r\t]"), {"type": "NFC"}, strip]
    splitters = [_metaspace("always" if settings.get("add_prefix_space", True) else "first")]
    if settings.get("split_by_punct"):
        splitters.insert(0, {"type": "Punctuation", "behavior": "Isolated"})
    pieces, unknown = file["model"]["vocab"], [str(settings["unk_token"]), 0.0]
    index = pieces.index(unknown) if unknown in pieces else settings.get("unk_id", 1)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": _unigram(file, index),
    }


def _bpe(file: Step, **options: Any) -> Step:
    return {"type": "BPE", **{part: file["model"][part] for part in ("vocab", "merges")}, **options}


def _unigram(file: Step, unknown: int) -> Step:
    return {"type": "Unigram", "vocab": file["model"]["vocab"], "unk_id": unknown}


def _bytes(settings: Settings) -> Step:
    adds_space = bool(settings.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True}


def _split(pattern: Step, behavior: str) -> Step:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _metaspace(scheme: str) -> Step:
    return {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme}


def _character_map(file: Step) -> Step | None:
    return next((s for s in steps_of(file.get("normalizer")) if s["type"] == "Precompiled"), None)


def _tokens(**by_role: str) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in by_role.items()}


_TYPED = {"model_input_names": ["input_ids", "token_type_ids"]}
_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_DEBERTA = _BERT | _tokens(bos="[CLS]", eos="[SEP]") | _TYPED
_LLAMA = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA = _LLAMA | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_CAMEMBERT = {"additional_special_tokens": ["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"]}
_GEMMA = _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_END = "<|endoftext|>"

_ONE_SEPARATOR = ("cls $A sep", "cls $A sep $B:1 sep:1")
_TWO_SEPARATORS = ("cls $A sep", "cls $A sep sep $B sep")
_TWO_ENDS = ("bos $A eos", "bos $A eos eos $B eos")

_CLASSES = {
    "Bert": TokenizerClass("WordPiece", _word_piece, _BERT | _TYPED, _ONE_SEPARATOR),
    "DistilBert": TokenizerClass("WordPiece", _word_piece, _BERT, _ONE_SEPARATOR),
    "MPNet": TokenizerClass(
        "WordPiece", _word_piece, _ROBERTA | _tokens(unk="[UNK]"), _TWO_SEPARATORS
    ),
    "Roberta": TokenizerClass("BPE", _byte_level, _ROBERTA, _TWO_SEPARATORS),
    "Deberta": TokenizerClass("BPE", _byte_level, _DEBERTA, _TWO_SEPARATORS),
    "GPT2": TokenizerClass("BPE", _byte_level, _tokens(bos=_END, eos=_END, unk=_END)),
    "Qwen2": TokenizerClass("BPE", _qwen, _tokens(eos=_END, unk=_END, pad=_END)),
    "Llama": TokenizerClass("BPE", _llama, _LLAMA),
    "Gemma": TokenizerClass("BPE", _gemma, _GEMMA),
    "XLMRoberta": TokenizerClass("Unigram", _xlm_roberta, _ROBERTA, _TWO_ENDS),
    "Camembert": TokenizerClass("Unigram", _camembert, _ROBERTA | _CAMEMBERT, _TWO_ENDS),
    "DebertaV2": TokenizerClass("Unigram", _deberta_v2, _DEBERTA, _ONE_SEPARATOR),
}
# This one takes the whole file.
_PLAIN = "PreTrained"
_CLASSES[_PLAIN] = TokenizerClass("", lambda file, settings: {}, {})
_ALIASES = {"Electra": "Bert", "MobileBert": "Bert", "TokenizersBackend": _PLAIN}

# By `model_type`, where no class is stated.
_USUAL = {
    **dict.fromkeys(("bert", "distilbert", "electra", "nomic_bert"), "Bert"),
    **dict.fromkeys(("xlm-roberta", "gte"), "XLMRoberta"),
    "camembert": "Camembert",
    "deberta": "Deberta",
    "deberta-v2": "DebertaV2",
    "gemma3_text": "Gemma",
    "mpnet": "MPNet",
    "qwen3": "Qwen2",
    "roberta": "Roberta",
}
# For these types, transformers disregards the stated class.
_FORCED = {"mistral": _PLAIN, "modernbert": _PLAIN, "qwen2": "Qwen2"}


def find_class(stated: Any, model_type: str, file: Step) -> tuple[str, TokenizerClass]:
    """The class, and its name without "Tokenizer"."""
    kind = model_kind(file["model"])
    name = str(stated).removesuffix("Fast").removesuffix("Tokenizer")
    name = _ALIASES.get(name, name)
    if stated and name not in _CLASSES:
        raise ValueError(
            f"The tokenizer_class {stated!r} is not supported. These are: "
            f"{', '.join(f'{known}Tokenizer' for known in _CLASSES)}."
        )
    is_byte_level = any(s["type"] == "ByteLevel" for s in steps_of(file.get("pre_tokenizer")))
    if not stated or model_type in _FORCED:
        name = (_USUAL | _FORCED).get(model_type, _PLAIN)
        name = name if _CLASSES[name].model == kind else _PLAIN
    elif name == "Llama" and is_byte_level:
        name = _PLAIN
    elif name != _PLAIN and _CLASSES[name].model != kind:
        raise ValueError(
            f"The tokenizer_class {stated!r} reads a {_CLASSES[name].model} vocabulary, but the "
            f"checkpoint has a {kind} one. To use its tokenizer.json as it is, state "
            '"PreTrainedTokenizerFast".'
        )
    if name == _PLAIN and "version" not in file:  # A bare vocab.txt has no steps of its own.
        name = "Bert"
    return name, _CLASSES[name]
