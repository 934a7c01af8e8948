"""The steps of a tokenizer as tokenizer.json describes them, and which of them we understand."""

from typing import Any

Step = dict[str, Any]

SPACE_MARK = "\u2581"  # SentencePiece's stand-in for a space.

# The patterns by which byte-level tokenizers split a text into words.
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

_LOCAL_KINDS = {
    *("BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled"),
    *("Prepend", "Strip", "StripAccents"),
    *("BertPreTokenizer", "ByteLevel", "Digits", "Metaspace", "Punctuation"),
    *("Whitespace", "WhitespaceSplit"),
}
_SPACE_PATTERNS = [
    {"String": " "},
    *({"Regex": pattern} for pattern in (" {2,}", r"\s+", r"\s{2,}|[\n\r\t]")),
]
_WORD_PATTERNS = [{"Regex": pattern} for pattern in (GPT2_WORDS, QWEN_WORDS, LLAMA_WORDS)]


def steps_of(part: Step | None) -> list[Step]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if not part:
        return []
    if part["type"] != "Sequence":
        return [part]
    inner = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for each in inner for step in steps_of(each)]


def model_kind(model: Step) -> str:
    """Old files do not state it."""
    if "type" in model:
        return model["type"]
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"


def is_local(step: Step) -> bool:
    """Whether a character's fate depends only on its neighbours, or on the run that it is in."""
    if step["type"] == "Replace":
        return step["pattern"] in _SPACE_PATTERNS and step["content"] in (" ", SPACE_MARK)
    if step["type"] == "Split":
        return splits_words(step) or step["pattern"] == {"String": " "}
    return step["type"] in _LOCAL_KINDS


def splits_words(step: Step) -> bool:
    """Whether this is a byte-level tokenizer's pattern, which ends a word before a space."""
    if step["type"] == "Split":
        is_plain = step["behavior"] == "Isolated" and not step["invert"]
        return is_plain and step["pattern"] in _WORD_PATTERNS
    return step["type"] == "ByteLevel" and step.get("use_regex", True)


def normalize(library: Any, text: str) -> str:
    normalizer = library.normalizer
    return text if normalizer is None else normalizer.normalize_str(text)
