"""Tiny random checkpoints with tokenizers of each kind, all saved by transformers."""

import functools
import re
import tempfile
from pathlib import Path

import pytest
from families import auto

AWKWARD = [
    "Ada Lovelace went to Paris.",
    "Café naïve, Zoë's résumé: 3.5%!",
    "cafe\u0301 in Straße, re\u0301sume\u0301",
    "red 🙂 cat 👩\u200d🔬 dog",
    "東京 is in 日本。",
    "  two  blanks\tand a\nline ",
    "",
    "   ",
]
LONG = "It rained all night in Paris, and the street is wet. " * 12
TEXTS = [*AWKWARD, LONG]
MAX_LENGTH = 48
ENTITIES = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
NLI = ("CONTRADICTION", "neutral", "Entailment")

# WordPiece, byte-level BPE and Unigram.
each_tokenizer = pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])

_CORPUS = [*AWKWARD[:3], LONG, "This example is a red or blue cat or dog. Who? Where? query: 東"]
_WORDS = re.findall(r"\w\w+", LONG[:53] + "red blue cat dog Who Love")
_scratch = tempfile.TemporaryDirectory()


@functools.cache
def _tokenizer(family):
    transformers = pytest.importorskip("transformers")
    options = {"model_max_length": MAX_LENGTH}
    # The trainers of WordPiece and Unigram give another vocabulary in each run.
    letters = sorted({*"".join(_CORPUS)} - {*" \u0301"})
    if family == "roberta":
        empty = transformers.RobertaTokenizer(**options)
        made = empty.train_new_from_iterator(_CORPUS * 3, 330, show_progress=False)
    elif family == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *letters]
        pieces += [f"▁{word}" for word in _WORDS]
        made = transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces], **options)
    elif family == "deberta-v2":
        pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "▁", *letters]
        made = transformers.DebertaV2Tokenizer([(piece, -1.0) for piece in pieces], **options)
    else:
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
        pieces += [f"##{letter}" for letter in letters] + [word.lower() for word in _WORDS]
        made = transformers.BertTokenizer({x: i for i, x in enumerate(pieces)}, **options)
    # As some published files have them. Neither may reach a text.
    made.backend_tokenizer.enable_padding(length=16)
    made.backend_tokenizer.enable_truncation(4)
    return made


@functools.cache
def checkpoint(head="", labels=(), family="bert", *, layers=1, vocab_size=400, **fields):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = _tokenizer(family)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=vocab_size,
        hidden_size=32,
        num_hidden_layers=layers,
        num_attention_heads=1,
        intermediate_size=32,
        max_position_embeddings=66,
        pad_token_id=tokenizer.pad_token_id,
        **fields,
    )
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    torch.manual_seed(0)
    model = auto(head, transformers).from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(name.endswith("Norm.weight")), 0.2)
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def classifier(*labels, **fields):
    return checkpoint("ForSequenceClassification", labels, **fields)


def tagger(family="bert"):
    return checkpoint("ForTokenClassification", ENTITIES, family)


def reader(family="bert"):
    return checkpoint("ForQuestionAnswering", (), family)
