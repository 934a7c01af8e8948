"""`tokenize` and `tokenize_words`, which give ids for training."""

import shutil

import numpy as np
import pytest
from text_checkpoints import TEXTS, checkpoint
from tokenizer_cases import edit, theirs

from jaxops.models import AutoModel
from jaxops.text import tokenize, tokenize_words

each_tokenizer = pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "deberta-v2"])


@each_tokenizer
def test_ids_and_types_are_those_of_transformers(family):
    folder, pairs = checkpoint(family=family), [("Who?", text) for text in TEXTS if text]
    model = AutoModel.from_pretrained(folder)
    encoded = theirs(folder)(pairs, truncation=True, max_length=20, return_token_type_ids=True)
    ids, types = tokenize(model, pairs, 20)
    assert [x.tolist() for x in ids] == encoded["input_ids"]
    # DeBERTa's tokenizer gives types, for which this model has no table.
    expected = [np.multiply(x, family == "bert").tolist() for x in encoded["token_type_ids"]]
    assert [x.tolist() for x in types] == expected


@each_tokenizer
def test_a_word_starts_at_the_token_of_its_first_character(family):
    folder, words = checkpoint(family=family), ["Zoë's", "résumé", "", "went", "東京", "."]
    model, text = AutoModel.from_pretrained(folder), " ".join(words)
    (ids, cut_ids), (starts, cut_starts) = tokenize_words(model, [words, words * 900], 48)
    encoded, expected = theirs(folder)(text), np.full(len(ids), -1)
    for index in (0, 1, 3, 4, 5):
        expected[encoded.char_to_token(text.index(words[index]))] = index
    assert ids.tolist() == encoded["input_ids"]
    assert starts.tolist() == expected.tolist()
    assert len(cut_ids) == 48 and cut_starts[: len(ids) - 1].tolist() == expected[:-1].tolist()


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("roberta", "sentence_roberta_config.json", {"do_lower_case": True}),
        ("roberta", "sentence_bert_config.json", {"processor_kwargs": {"add_prefix_space": True}}),
        ("bert", "sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": False}}),
        ("bert", "sentence_bert_config.json", {"tokenizer_args": {"truncation_side": "left"}}),
    ],
)
def test_what_sentence_transformers_says_of_tokenising_holds(tmp_path, family, name, settings):
    oracle = pytest.importorskip("sentence_transformers").SentenceTransformer
    oracle(str(checkpoint(family=family)), device="cpu").save(str(tmp_path))
    shutil.move(tmp_path / "sentence_bert_config.json", tmp_path / name)
    edit(tmp_path, name, **settings)
    batch = oracle(str(tmp_path), device="cpu").preprocess(TEXTS)
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    expected = [ids[mask == 1].tolist() for ids, mask in rows]
    ids, _ = tokenize(AutoModel.from_pretrained(tmp_path), TEXTS, 48)
    assert [x.tolist() for x in ids] == expected
    assert expected != theirs(tmp_path)(TEXTS, truncation=True)["input_ids"]
