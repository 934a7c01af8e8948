"""Words, entities and answers, from models whose weights fix the result for each token."""

import functools
import itertools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from text_checkpoints import checkpoint
from text_oracles import EXACT, word_edges
from tokenizers import models, normalizers, pre_tokenizers, processors

from jaxops.text import EntityTagger, QuestionAnswerer

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
NAMES = "Anna Berlin Paris Rome New York City Love Ada"
LETTERS = "abcdefghijklmnopqrstuvwxyzABO.,'()!-我去开会北京がかカนกรุนेहरू🙂"
KINDS = ["wordpiece", "uncased", "unigram", "bytes", "trimmed bytes"]
BIO = ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")

each_kind = pytest.mark.parametrize("kind", KINDS)
_scratch = tempfile.TemporaryDirectory()


@functools.cache
def tokenizer(kind):
    """Each has a token for every name, but spells Lovelace in pieces."""
    names, letters = NAMES.split(), sorted({*LETTERS, "न"})
    framing = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
    )
    if kind in ("wordpiece", "uncased"):
        names = [name.lower() if kind == "uncased" else name for name in names]
        pieces = [*SPECIAL, *names, *letters, *(f"##{letter}" for letter in letters)]
        made = tokenizers.Tokenizer(models.WordPiece({x: i for i, x in enumerate(pieces)}))
        made.normalizer = normalizers.BertNormalizer(lowercase=kind == "uncased")
        made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "unigram":
        pieces = [*SPECIAL, "▁", "北京", "明天", ").", *letters, *(f"▁{name}" for name in names)]
        made = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 1))
        made.normalizer = normalizers.NFKC()
        made.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
    else:
        whole = [").", "'s", *names, *(f"Ġ{name}" for name in names)]
        pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *whole]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        made = tokenizers.Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        if kind == "trimmed bytes":
            framing = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2), True, False)
    made.post_processor = framing
    return made


def fixed(kind, logits_of, labels=None):
    """A tagger for `labels`, or else a reader, whose logits for a token are `logits_of(token)`."""
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    source = checkpoint("ForTokenClassification" if labels else "ForQuestionAnswering")
    weights = safetensors.numpy.load_file(source / "model.safetensors")
    weights = {name: np.full_like(x, name.endswith("Norm.weight")) for name, x in weights.items()}
    table, made = weights["bert.embeddings.word_embeddings.weight"], tokenizer(kind)
    # Each row has a mean of 0 and a variance of 1, so the norms leave it as it is.
    for token, index in made.get_vocab().items():
        logits = np.divide(logits_of(token), 16)
        half = np.pad(logits, (0, 16 - len(logits)))
        half[-1] = np.sqrt(16 - np.square(logits).sum())
        table[index] = [*half, *-half]
    head = "classifier" if labels else "qa_outputs"
    weights[f"{head}.weight"] = 16 * np.eye(len(logits), 32, dtype=np.float32)
    weights[f"{head}.bias"] = np.zeros(len(logits), np.float32)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    if labels:
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    (folder / "config.json").write_text(json.dumps(config))
    made.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tagger(kind, tags, labels=BIO, rest="O", **options):
    """`tags` has the label of each token, by its text without a marker or capitals."""
    tags = {token.lower(): label for token, label in tags.items()}

    def logits_of(token):
        label = tags.get((token.lstrip("▁Ġ") or token).lower(), rest)
        return 8 * np.eye(len(labels))[labels.index(label)]

    return EntityTagger(fixed(kind, logits_of, labels), **EXACT, **options)


def words(entities):
    return [entity["word"] for entity in entities]


@each_kind
def test_a_word_ends_at_punctuation_and_at_any_space(kind):
    tags = {"Anna": "B-PER", "Love": "B-PER", "Berlin": "B-LOC", "Paris": "B-LOC"}
    cases = {
        "Anna, from Berlin, left": ["Anna", "Berlin"],
        "Offices\nParis\nBerlin": ["Paris", "Berlin"],
        "a\tParis\u00a0b\u3000Berlin\r\n\r\n  Anna  ": ["Paris", "Berlin", "Anna"],
        "Anna's cat (in Paris). Berlin-born": ["Anna", "Paris", "Berlin"],
        "Breaking‼️ Anna went to Paris‼️": ["Anna", "Paris"],
        "so \ud800 Anna": ["Anna"],
    }
    assert list(map(words, tagger(kind, tags)([*cases]))) == list(cases.values())


@each_kind
def test_where_the_words_are(kind):
    each_word = tagger(kind, {}, rest="B-LOC")
    cases = {
        "Lovelace, naïve cafe\u0301!": ["Lovelace", ",", "naïve", "cafe\u0301", "!"],
        "नेहरू. नेहरू": ["नेहरू", ".", "नेहरू"],
        "a‼️ ☃ b☃c 👩\u200d🔬": ["a", "‼️", "☃", "b☃c", "👩\u200d🔬"],
        "\ufeffsoft\u00adly\u200b \n\n ½": ["soft\u00adly", "½"],
        "x我去y がカ": ["x", "我", "去", "y", "が", "カ"],
        "กรุน 서울에": ["ก", "รุ", "น", "서울에"],
        " \n": [],
    }
    assert list(map(words, each_word([*cases]))) == list(cases.values())


@pytest.mark.parametrize("marker", ["O", "B-LOC"])
def test_a_word_that_follows_a_lone_marker(marker):
    tag = tagger("unigram", {"北京": "B-LOC", "▁": marker})
    found = tag(["Anna 北京 Rome", "Anna我明天去北京开会"])
    assert [[(x["start"], x["end"]) for x in each] for each in found] == [[(5, 7)], [(8, 10)]]


@pytest.mark.parametrize("kind", ["unigram", "bytes", "trimmed bytes"])
def test_a_marker_has_its_words_label_and_other_spaces_have_none(kind):
    tag = tagger(kind, {"▁": "B-PER", "Ġ": "B-PER", "Ċ": "B-PER", "z": "I-LOC"})
    (entity,) = tag("Rome  Rome\nRome zoe Rome ")
    assert (entity["word"], entity["entity_group"]) == ("zoe", "PER")


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-LOC I-LOC E-LOC S-LOC S-LOC", "New York City/Paris/Rome"),
        ("B-LOC I-LOC L-LOC U-LOC U-LOC", "New York City/Paris/Rome"),
        ("B_LOC M_LOC E_LOC S_LOC S_LOC", "New York City/Paris/Rome"),
        ("B-LOC E-LOC I-LOC S-LOC E-LOC", "New York/City/Paris/Rome"),
        ("B-LOC I-LOC B-LOC I-LOC I-PER", "New York/City/Paris/Rome"),
        ("I-LOC I-LOC I-LOC I-LOC B-LOC", "New York City/Paris/Rome"),
        ("I-LOC I-LOC I-LOC I-LOC I-LOC", "New York City/Paris Rome"),
        ("LOC LOC PER LOC LOC", "New York/City/Paris Rome"),
        ("B I I B B", "New York City/Paris/Rome"),
        ("E-MAIL E-MAIL E-MAIL PHONE PHONE", "New York City/Paris Rome"),
    ],
)
def test_each_scheme_groups_as_it_says(tags, expected):
    tags = dict(zip(["New", "York", "City", "Paris", "Rome"], tags.split(), strict=True))
    found = tagger("wordpiece", tags, ("O", *sorted({*tags.values()})))(
        "New York City and then Paris Rome"
    )
    assert words(found) == expected.split("/")
    assert found[0]["entity_group"] == {"B": "ENTITY", "E-MAIL": "E-MAIL"}.get(tags["New"], "LOC")


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_no_edge_of_a_window_cuts_an_entity(kind):
    tags = {"Ada": "B-PER", "Love": "I-PER", "c": "B-LOC", "##c": "B-LOC"}
    texts = [f"{'Rome ' * at}Ada Lovelace{' Rome' * (30 - at)}" for at in range(31)]
    found = tagger(kind, tags, max_length=14)(texts)
    assert list(map(words, found)) == [["Ada Lovelace"]] * len(texts)
    cut = tagger(kind, tags, max_length=14, too_long="truncate")
    assert list(map(words, cut(texts[10:13]))) == [["Ada Lovelace"], ["Ada"], []]


def reader(kind, starts, ends, **options):
    def logits_of(token):
        return [each.get(token.lstrip("▁Ġ#"), 0) for each in (starts, ends)]

    return QuestionAnswerer(fixed(kind, logits_of), **EXACT, **options)


@each_kind
def test_an_answer_is_whole_words(kind):
    found = reader(kind, {"l": 8, "ह": 9, "¹": 9}, {"c": 8, "ह": 9, "¹": 9})
    answers = found("Who?", ["by Ada Lovelace, in Paris", "by नेहरू."])
    assert [each["answer"] for each in answers] == ["Lovelace", "नेहरू"]


def test_an_answer_is_found_whole_at_every_place_in_a_long_context():
    # A window with Paris alone is surer of it than one with the answer, which has rivals.
    starts, ends = {"New": 12, "York": 11.5, "Paris": 9}, {"City": 12, "York": 11.5, "Paris": 9}
    contexts = [f"{'a ' * at}New York City {'a ' * (70 - at)}Paris" for at in range(50)]
    found = reader("wordpiece", starts, ends, max_length=20)("a", contexts)
    assert [(x["answer"], x["start"]) for x in found] == [
        ("New York City", 2 * at) for at in range(50)
    ]
    assert [x["score"] for x in found] == pytest.approx([(1 + np.exp(-0.5)) ** -2] * 50, abs=1e-3)


def random_text(rng):
    parts = [
        *NAMES.split(),
        *LETTERS,
        *" " * 30,
        *"\n\t\u00a0\u3000\u2003",
        *"‼…«»。、¿$+½™ﬁİßǆ\u0301\ufe0f",
        "👩\u200d🔬",
    ]
    # Greek to Arabic, Devanagari, Thai, kana, Han, Hangul, emoji.
    blocks = [0x3B1, 0x430, 0x5D0, 0x627, 0x915, 0x93E, 0xE01, 0x3042, 0x4E00, 0xAC00, 0x1F600]
    parts += [chr(block + rng.randrange(16)) for block in blocks * 3]
    return "".join(rng.choices(parts, k=rng.randrange(40)))


@each_kind
def test_spans_of_random_text_are_whole_words_that_never_overlap(kind):
    rng, labels = random.Random(0), (*BIO, "E-LOC", "S-PER")
    texts = [random_text(rng) for _ in range(200)]
    tags = {token: rng.choice(labels) for token in sorted(tokenizer(kind).get_vocab())}
    found = tagger(kind, tags, labels, "B-LOC", max_length=30)(texts)
    chances = {token.lstrip("▁Ġ#"): rng.uniform(0, 8) for token in tags}
    answers = reader(kind, chances, chances, max_length=30)("a", texts)
    assert sum(map(len, found)) > len(texts)
    for text, entities, answer in zip(texts, found, answers, strict=True):
        assert all(a["end"] <= b["start"] for a, b in itertools.pairwise(entities)), text
        spans = [(x["word"], x) for x in entities] + [(answer["answer"], answer)] * any(entities)
        for word, span in spans:
            assert word == text[span["start"] : span["end"]] == word.strip() != "", text
            assert {span["start"], span["end"]} <= word_edges(text), (text, word)
