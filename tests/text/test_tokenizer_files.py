"""Each setting of a tokenizer's files is followed as transformers follows it, or is refused."""

import json

import pytest
from tokenizer_cases import (
    FAMILIES,
    as_lists,
    assert_same,
    each_family,
    edit,
    new_folder,
    ours,
    theirs,
)

pytestmark = pytest.mark.filterwarnings("error:.*jaxops does not know")

TEXTS = [
    "The Café in 北京大学, it's  1887.\nNew York ",
    "[unused0] a<new> <NEW> b <other>cat",
    "a [MASK] b <mask> c[SEP] </s> <|endoftext|> <s>NOTUSED",
]
PAIRS = [(first, second) for first in TEXTS for second in ("a cat", TEXTS[0])]
some_families = pytest.mark.parametrize(
    "family", ["bert", "mpnet", "roberta", "modernbert", "qwen3", "camembert", "deberta-v2"]
)


def check(folder):
    tokenizer, oracle = ours(folder), theirs(folder)
    for items, max_length in [(TEXTS, 200), (PAIRS, 200), (TEXTS, 9)]:
        assert_same(tokenizer, oracle, items, max_length)
    return tokenizer


def bare(folder):
    """Leaves vocab.txt in place of tokenizer.json."""
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)) + "\n")
    return folder


@each_family
def test_a_class_keeps_only_the_vocabulary_of_its_file(family):
    folder = new_folder(family)
    check(folder)
    steps = {"normalizer": {"type": "NFKD"}, "pre_tokenizer": {"type": "Whitespace"}}
    edit(folder, "tokenizer.json", post_processor=None, **steps)
    check(folder)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama"])
def test_without_settings_the_models_type_decides(family):
    folder = new_folder(family)
    (folder / "tokenizer_config.json").unlink()
    check(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"do_lower_case": False, "strip_accents": True}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("bert", {"do_basic_tokenize": False, "never_split": ["it's"], "padding_side": "left"}),
        ("bert", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("bert", {"cls_token": "<s>", "sep_token": "</s>", "unk_token": "<unk>"}),
        ("bert", {"tokenizer_class": "DistilBertTokenizerFast"}),
        ("bert", {"tokenizer_class": "ElectraTokenizer", "do_lower_case": False}),
        ("bert", {"tokenizer_class": "MPNetTokenizer"}),
        ("bert", {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}),
        ("bert", {"truncation_side": "left", "auto_map": {"AutoConfig": "a.B"}}),
        ("roberta", {"add_prefix_space": True, "trim_offsets": False}),
        ("roberta", {"tokenizer_class": "GPT2Tokenizer"}),
        ("modernbert", {"add_prefix_space": True, "tokenizer_class": "RobertaTokenizer"}),
        ("modernbert", {"model_input_names": ["input_ids", "token_type_ids"]}),
        ("xlm-roberta", {"add_prefix_space": False, "do_lower_case": True}),
        ("deberta-v2", {"do_lower_case": True, "split_by_punct": True}),
        ("llama", {"legacy": True, "add_bos_token": False}),
    ],
    ids=str,
)
def test_settings_are_followed(family, settings):
    folder = new_folder(family)
    edit(folder, **settings)
    check(folder)


NEW = {"content": "<new>", "lstrip": True, "rstrip": True, "normalized": False}


@some_families
@pytest.mark.parametrize(
    "place",
    [
        lambda free: {"added_tokens.json": {"<other>": free + 1, "<new>": free}},
        lambda free: {"special_tokens_map.json": {"additional_special_tokens": ["[unused0]"]}},
        lambda free: {"special_tokens_map.json": {"extra_special_tokens": [NEW], "pad_token": "b"}},
        lambda free: {"special_tokens_map.json": {"mask_token": NEW}},
        lambda free: {
            "tokenizer_config.json": {"additional_special_tokens": ["[unused0]", "<new>"]}
        },
        lambda free: {"tokenizer_config.json": {"extra_special_tokens": {"a_token": "<new>"}}},
        lambda free: {"tokenizer_config.json": {"image_token": "<other>", "eos_token": "<new>"}},
        lambda free: {"tokenizer_config.json": {"mask_token": NEW | {"__type": "AddedToken"}}},
        lambda free: {"tokenizer_config.json": {"split_special_tokens": True}},
        lambda free: {
            "added_tokens.json": {"<new>": free},
            "tokenizer_config.json": {"additional_special_tokens": ["<new>"]},
        },
        lambda free: {
            "tokenizer_config.json": {"added_tokens_decoder": {free: NEW}},
            "special_tokens_map.json": {"additional_special_tokens": ["<other>"]},
        },
    ],
)
def test_added_tokens_are_found_wherever_they_are_listed(family, place):
    folder = new_folder(
        family, **{"additional_special_tokens": []} if family == "camembert" else {}
    )
    edit(folder, extra_special_tokens=...)
    for name, fields in place(theirs(folder).vocab_size).items():
        edit(folder, name, **fields)
    check(folder)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
@pytest.mark.parametrize("lowers", [True, False])
def test_a_bare_vocabulary(family, lowers):
    folder = bare(new_folder(family))
    edit(folder, do_lower_case=lowers, additional_special_tokens=["[unused0]"])
    edit(folder, "added_tokens.json", **{"<new>": len(theirs(folder))})
    library = check(folder).library
    assert library.decode(library.encode("the cats").ids) == "the cats"


def test_the_files_side_holds_but_not_their_lengths():
    folder = new_folder("bert")
    cutting = {"direction": "Left", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit(folder, "tokenizer.json", truncation=cutting)
    assert check(folder).max_length is None


def test_an_older_deberta_keeps_its_one_separator():
    folder, bert = new_folder("deberta"), new_folder("bert")
    frame = json.loads((bert / "tokenizer.json").read_text())["post_processor"]
    edit(folder, "tokenizer.json", post_processor=frame)
    assert ours(folder).special_tokens(2) == [1, 1, 1]


@pytest.mark.parametrize(
    ("settings", "encoder", "expected"),
    [
        ({"model_max_length": int(1e30)}, {}, None),
        ({"model_max_length": ..., "max_len": 77}, {}, 77),
        ({"model_max_length": 50.0, "max_len": 77}, {}, 50),
        ({"model_max_length": 50}, {"max_seq_length": 60}, 60),
        ({}, {"max_seq_length": 60, "tokenizer_args": {"model_max_length": 70}}, 70),
    ],
)
def test_the_stated_limit(settings, encoder, expected):
    folder = new_folder("bert")
    edit(folder, **settings)
    edit(folder, "sentence_bert_config.json", **encoder)
    assert ours(folder).max_length == expected


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ({"tokenizer_class": "XLMRobertaTokenizer"}, "XLMRobertaTokenizer.*Unigram"),
        ({"auto_map": {"AutoTokenizer": ["a.B", None]}}, "auto_map"),
        ({"auto_map": ["a.B", None]}, "auto_map"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
        ({"init_inputs": ["vocab.txt"]}, "init_inputs"),
        ({"truncation_side": "middle"}, "truncation_side"),
        ({"add_eos_token": True, "eos_token": "</s>"}, "add_eos_token"),
        ({"added_tokens_decoder": {"5000": NEW}}, "'<new>' the id 5000"),
        ({"cls_token": None}, "cls_token"),
        ({"mask_token": 3}, "3 in place of a token"),
        ({"model_max_length": "long"}, "limit"),
        ({"do_lower_case": "no"}, r"tokenizer_config\.json"),
    ],
    ids=str,
)
def test_what_cannot_be_followed_is_refused_by_name(settings, named):
    folder = new_folder("bert")
    edit(folder, **settings)
    with pytest.raises(ValueError, match=named):
        ours(folder)


def test_the_models_config_may_state_the_class():
    folder = new_folder("bert")
    edit(folder, tokenizer_class=...)
    edit(folder, "config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(ValueError, match="BertJapaneseTokenizer"):
        ours(folder)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("tokenizer_config.json", {"reverse_words": True}),
        ("special_tokens_map.json", {"reverse_words": True}),
        ("sentence_bert_config.json", {"processor_kwargs": {"reverse_words": True}}),
    ],
)
def test_an_unknown_key_is_named_in_a_warning(name, fields):
    folder = new_folder("bert")
    edit(folder, name, **fields)
    with pytest.warns(UserWarning, match=f"{name}.*reverse_words"):
        tokenizer = ours(folder)
    assert as_lists(tokenizer.encode(TEXTS, 200)[0].ids) == theirs(folder)(TEXTS)["input_ids"]


def test_files_that_cannot_be_used_are_explained():
    folder = new_folder("bert")
    (folder / "tokenizer.json").write_text('{"version": "1.0", "mod')
    with pytest.raises(ValueError, match=r"tokenizer\.json"):
        ours(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"SentencePiece.*save_pretrained"):
        ours(folder)
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n")
    with pytest.raises(ValueError, match=r"lacks \[CLS\], \[SEP\]"):
        ours(folder)
