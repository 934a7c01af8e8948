"""Tiny tokenizers of every class, saved by transformers, and random texts to try them on."""

import contextlib
import functools
import json
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer as Library
from tokenizers import models, pre_tokenizers, trainers

from jaxops.text._chat import Chat
from jaxops.text.tokenizer import Tokenizer

# For each model_type, its tokenizer's class and kind of vocabulary.
FAMILIES = {
    "bert": ("BertTokenizer", "pieces"),
    "distilbert": ("DistilBertTokenizer", "pieces"),
    "mpnet": ("MPNetTokenizer", "pieces"),
    "roberta": ("RobertaTokenizer", "bytes"),
    "deberta": ("DebertaTokenizer", "bytes"),
    "modernbert": ("GPT2Tokenizer", "bytes"),
    "qwen3": ("Qwen2Tokenizer", "bytes"),
    "xlm-roberta": ("XLMRobertaTokenizer", "unigram"),
    "camembert": ("CamembertTokenizer", "unigram"),
    "deberta-v2": ("DebertaV2Tokenizer", "unigram"),
    "llama": ("LlamaTokenizer", "merges"),
    "gemma3_text": ("GemmaTokenizer", "merges"),
}
each_family = pytest.mark.parametrize("family", FAMILIES)

_PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/nli-deberta-v3-xsmall",
    "answerdotai/ModernBERT-base",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "ibm-granite/granite-embedding-small-english-r2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "mixedbread-ai/mxbai-rerank-xsmall-v1",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-cased-distilled-squad",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
each_published = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.hub(name), *[pytest.mark.full] * (index > 2)])
        for index, name in enumerate(_PUBLISHED)
    ],
)

CHINESE = "我明天去北京开会\uff0c然后在东京大学读书。天气很好"
_WORDS = "the The cat cats New York new york it's I'll 1887 3.5% café Straße ΟΔΟΣ İz a b x>".split()  # noqa: SIM905
_WORDS += ["नेहरू", "กำลัง", "한국어", "北京", "大学", "</x", "don't", "...", "1234567"]
_SPACES = [*" \t\n\r\v\f\x1c\x85\xa0\u1680\u2003\u2028\u2029\u202f\u3000\u2581", "\r\n", " " * 30]
_ODD = [
    *"\0\x01\x7f\xad\u200b\u200d\ufeff\ufffd\ue000",  # Normalisers drop some of these.
    *"\u0301\u0323\u0338\u093e\u0e33\ufe0f\uff9e\u0600\u0d4e\u1100\u1161\u11a8",  # These join.
    *"\xb4\xa8\u037a\ufb01\ufdfa\u203c\u2026\uf900\uff5c|'.,!<>#\U0001f642\U00020000",
]
_scratch = tempfile.TemporaryDirectory()


def random_texts(count, tokens=(), seed=0):
    """Words, `tokens`, odd characters and any others, between all kinds of white space."""
    draw = random.Random(seed)

    def character():
        code = draw.randrange(draw.choice([0x80, 0x800, 0x3100, 0x10000, 0x110000]))
        return "?" if 0xD800 <= code < 0xE000 else chr(code)

    def text():
        pools = [_WORDS, _SPACES, _ODD, CHINESE, tokens or _WORDS, " ", None]
        weights = [draw.random() ** 2 * usual for usual in (4, 2, 2, 2, 1, 6, 1)]
        size = draw.choice([0, 1, 2, 3, 5, 8, 20, 20, 60, 60, 200, 1500])
        chosen = draw.choices(pools, weights, k=size)
        parts = [draw.choice(pool) if pool else character() for pool in chosen]
        for _ in range(size // 100):
            parts[draw.randrange(size)] *= draw.choice([2, 7, 40, 301])
        return "".join(parts)

    return [text() for _ in range(count)]


@functools.cache
def vocabulary(kind):
    library = Library(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else []
    if kind == "bytes":  # Unsplit, so that tokens span whatever a wrong split would part.
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<bos>", "<eos>", "<|endoftext|>"]
    specials += ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    corpus = [text[:100] for text in random_texts(300, seed=1)]
    library.train_from_iterator([*corpus, *[CHINESE, " ".join(_WORDS)] * 9], trainer)
    model = json.loads(library.to_str())["model"]
    tokens, merges = list(model["vocab"]), list(map(tuple, model["merges"]))
    if kind == "unigram":
        draw = random.Random(0)
        return {"vocab": [(x, 0.0 if x in specials else -draw.randint(8, 40) / 4) for x in tokens]}
    if kind == "pieces":
        tokens = [x[1:] if x[0] == "▁" else f"##{x}" for x in tokens if x.isprintable()] + tokens
        tokens = [*specials, "[unused0]", *(x for x in tokens if x.isprintable() and x.strip())]
        return {"vocab": {token: index for index, token in enumerate(dict.fromkeys(tokens))}}
    if kind == "merges":  # As Gemma's, it has one token that spans a space.
        tokens += [*(f"<0x{byte:02X}>" for byte in range(256)), ">▁"]
        merges.insert(0, (">", "▁"))
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}


def empty_folder():
    return Path(tempfile.mkdtemp(dir=_scratch.name))


def new_folder(family, added=(), **options):
    transformers = pytest.importorskip("transformers")
    name, kind = FAMILIES[family]
    tokenizer = getattr(transformers, name)(**vocabulary(kind), **options)
    tokenizer.add_tokens(list(added))
    folder = empty_folder()
    tokenizer.save_pretrained(folder)
    edit(folder, "config.json", model_type=family)
    if family == "modernbert":
        edit(folder, tokenizer_class="PreTrainedTokenizerFast")
    return folder


def published_folder(name):
    for file in ("tokenizer.json", "vocab.txt", "added_tokens.json", "special_tokens_map.json"):
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, file)
    hf_hub_download(name, "config.json")
    return Path(hf_hub_download(name, "tokenizer_config.json")).parent


def edit(folder, name="tokenizer_config.json", /, **fields):
    """Sets fields of a JSON file, and removes those that are given as `...`."""
    file = folder / name
    merged = (json.loads(file.read_text()) if file.exists() else {}) | fields
    file.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


def ours(folder, vocab_size=2**20, *, chats=False):
    """It needs no weights, and only a little of a config."""
    paths = [*folder.glob("*.json"), *folder.glob("vocab.txt"), *folder.glob("*.jinja")]
    files = {path.name: path.read_bytes() for path in paths}
    fields = json.loads(files["config.json"])
    config = SimpleNamespace(
        model_type=fields["model_type"], vocab_size=vocab_size, token_types=2, to_dict=fields.copy
    )
    return Tokenizer(files, config, Chat.read(files) if chats else None)


def theirs(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def as_lists(lists):
    return [lists.of(index).tolist() for index in range(len(lists.lengths))]


def assert_same(tokenizer, oracle, items, max_length=4096, **options):
    """`oracle` is transformers' tokenizer, which is given the whole of every text."""
    (ids, types, _), is_long = tokenizer.encode(items, max_length, **options)
    prefix = options.get("prefix", "")
    items = [prefix + x if isinstance(x, str) else (prefix + x[0], x[1]) for x in items]
    oracle.truncation_side = options.get("side", oracle.truncation_side)
    expected = oracle(items, truncation=True, max_length=max_length)
    for item, found, wanted in zip(items, as_lists(ids), expected["input_ids"], strict=True):
        assert found == wanted, ascii(item)[:2000]
    zeros = [[0] * length for length in ids.lengths]
    assert (as_lists(types) if types else zeros) == expected.get("token_type_ids", zeros)
    whole = oracle(items, verbose=False)["input_ids"]
    assert is_long.tolist() == [len(each) > max_length for each in whole]
