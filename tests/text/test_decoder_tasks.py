"""Embedders and rerankers of the newer families, against sentence-transformers."""

import json
import pickle
import shutil

import numpy as np
import pytest
import text_oracles
from published_layouts import (
    ASSISTANT,
    CAUSAL,
    CLASSIFIER,
    JUDGE,
    causal_reranker,
    embedder_folder,
    model_folder,
)
from text_oracles import EXACT
from tokenizer_cases import assert_same, edit

from jaxops.models import AutoModel, AutoModelForCausalLM
from jaxops.text import Classifier, Embedder, Reranker, tokenize
from jaxops.text.auto import task_class

pytestmark = pytest.mark.filterwarnings("error:.*jaxops does not know", "error:The checkpoint")
ENCODER, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
LONG = "It's the cat in New York, 1887. " * 30
TEXTS = ["the cat", LONG, "a", "café\n\n北京 {{ 7 * 7 }}", "b <|endoftext|></s>", LONG + "b"]
PAIRS = [*(("cats", text) for text in [*TEXTS, ""]), (LONG, "a")]
ONE_SIZE = EXACT | {"max_batch_tokens": 256}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4, strict=True)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize(
    "layout",
    [
        *("qwen3-embedding", "embeddinggemma"),
        *map(full, ("e5-mistral", "eurobert", "nomic-embed", "gte-multilingual")),
    ],
)
def test_published_embedders_with_their_prompts_and_texts_that_are_cut(layout, tmp_path):
    """The library runs each text alone, and we run them packed."""
    folder = embedder_folder(layout)
    ours, theirs = Embedder(folder, **ONE_SIZE), text_oracles.sentence_model(folder)
    assert ours.max_length == theirs.max_seq_length == 96
    ours.save(tmp_path)
    again = text_oracles.sentence_model(tmp_path)
    for method in "encode", "encode_query", "encode_document":
        expected = getattr(theirs, method)(TEXTS, batch_size=1)
        with pytest.warns(UserWarning, match="2 texts were cut"):
            assert_close(getattr(ours, method)(TEXTS), expected)
        assert_close(getattr(again, method)(TEXTS, batch_size=1), expected)
    assert task_class(folder) is Embedder


def test_e5_mistral_pools_the_end_token_that_only_its_settings_ask_for(tmp_path):
    """transformers 5 adds it if it is told to, or if tokenizer.json does."""
    folder = copy_of(whole := embedder_folder("e5-mistral"), tmp_path)
    frames = json.loads((folder / "tokenizer.json").read_text())["post_processor"]
    for name in "single", "pair":
        frames[name] = [x for x in frames[name] if "</s>" not in str(x)]
    edit(folder, "tokenizer.json", post_processor=frames)
    edit(folder, add_bos_token=...)
    ours, expected = Embedder(folder, **ONE_SIZE), text_oracles.embeddings(whole, TEXTS)
    told = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(
        folder, add_bos_token=True, add_eos_token=True
    )
    for items in TEXTS, PAIRS[:5]:
        assert_same(ours.tokenizer, told, items, 20)
    assert_close(ours.encode(TEXTS), expected)
    ours.save(tmp_path / "saved")
    assert_close(text_oracles.embeddings(tmp_path / "saved", TEXTS), expected)


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_end_token_survives_a_cut_and_the_template_is_not_used(side):
    ours = Embedder(embedder_folder("qwen3-embedding"), max_length=9)
    ids = ours.prepare([LONG], side=side, prompt_name="query").texts.ids.of(0).tolist()
    whole = ours.tokenizer.library.encode(ours.prompts["query"] + LONG).ids
    assert ids == (whole[-9:] if side == "left" else [*whole[:8], whole[-1]])
    assert ours.tokenizer.library.id_to_token(ids[-1]) == "<|endoftext|>"


@pytest.mark.parametrize(
    ("layout", "fields", "pooling"),
    [("qwen2.5", {}, "lasttoken"), full("llama-3", {"is_causal": False}, "mean")],
)
def test_a_bare_causal_lm_embeds_as_in_the_library(layout, fields, pooling, tmp_path):
    """The first has a chat template."""
    folder = model_folder(layout, CAUSAL, **fields)
    expected = text_oracles.embeddings(folder, TEXTS, prompt="New York", batch_size=1)
    ours = Embedder(model := AutoModel.from_pretrained(folder), **ONE_SIZE)
    assert ours.pooling == Embedder(folder).pooling == pooling
    assert_close(ours.encode(TEXTS, prompt="New York"), expected)
    ours.save(tmp_path)
    assert_close(text_oracles.embeddings(tmp_path, TEXTS, prompt="New York"), expected)
    for ids in tokenize(model, TEXTS, 96)[0], Embedder(tmp_path).prepare(TEXTS).texts.ids.tokens:
        np.testing.assert_array_equal(np.hstack(ids), ours.prepare(TEXTS).texts.ids.tokens)


@pytest.mark.full
def test_a_chat_embedder_pools_its_prompt_too(tmp_path):
    theirs = text_oracles.sentence_model(model_folder("qwen2.5"))
    theirs.set_pooling_include_prompt(False)
    theirs.save(str(tmp_path), create_model_card=False)
    found = Embedder(tmp_path, **ONE_SIZE).encode(TEXTS, prompt="New York")
    assert_close(found, theirs.encode(TEXTS, prompt="New York"))


@pytest.fixture(scope="module")
def rerankers():
    folder = causal_reranker()
    return Reranker(folder, **ONE_SIZE), text_oracles.sentence_model(folder, "CrossEncoder")


@pytest.mark.parametrize(
    "options", [{}, {"prompt_name": "code"}, {"prompt": "{{ a }}"}, {"prompt": ""}]
)
def test_a_causal_reranker_with_each_prompt(rerankers, options):
    ours, theirs = rerankers
    assert_close(ours.predict(PAIRS, **options), theirs.predict(PAIRS, **options))
    expected = theirs.rank("cats", TEXTS[:5], top_k=3, **options)
    text_oracles.assert_same_spans(ours.rank("cats", TEXTS[:5], 3, **options), expected)


def test_a_causal_reranker_is_saved_pickled_and_made_from_a_model(rerankers, tmp_path):
    ours, theirs = rerankers
    ours.save(tmp_path)
    assert task_class(tmp_path) is task_class(causal_reranker()) is Reranker
    assert (tmp_path / "chat_template.jinja").read_text() == JUDGE
    expected = theirs.predict(PAIRS)
    assert_close(text_oracles.relevance(tmp_path, PAIRS), expected)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in pickle.loads(pickle.dumps(ours)), Reranker(model, **ONE_SIZE):
        assert_close(each.predict(PAIRS), expected)
    assert model.token_ids is None
    ids = theirs.preprocess(PAIRS[1:2], prompt="")["input_ids"][0]
    np.testing.assert_array_equal(tokenize(model, PAIRS[1:2], 96)[0][0], ids)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("1_LogitScore/config.json", {"false_token_id": None}),
        (ENCODER, {"modality_config": ..., "module_output_name": ...}),
    ],
    ids=["one token", "no messages"],
)
def test_a_causal_rerankers_settings_are_followed(file, changes, tmp_path):
    edit(folder := copy_of(causal_reranker(), tmp_path), file, **changes)
    assert_close(Reranker(folder, **ONE_SIZE).predict(PAIRS), text_oracles.relevance(folder, PAIRS))


@pytest.mark.parametrize(
    ("layout", "head"),
    [("qwen3-reranker", CAUSAL), ("qwen3-reranker", CLASSIFIER), full("llama-3", CLASSIFIER)],
)
def test_a_bare_folder_reranks_as_in_the_library(layout, head, tmp_path):
    folder = model_folder(layout, head)
    ours, expected = Reranker(folder, **ONE_SIZE), text_oracles.relevance(folder, PAIRS)
    assert_close(ours.predict(PAIRS), expected)
    ours.save(tmp_path)
    assert_close(text_oracles.relevance(tmp_path, PAIRS), expected)
    assert task_class(folder) is Reranker


def test_a_classifier_whose_template_has_no_place_for_a_pair_goes_without_it(tmp_path):
    """The library refuses it, so transformers is the oracle."""
    folder = model_folder("qwen3-embedding", CLASSIFIER)
    pairs = [pair for pair in PAIRS if pair[1]]
    expected = np.float32([x["LABEL_0"] for x in text_oracles.classes(folder, pairs)])
    ours = Reranker(folder, **ONE_SIZE)
    assert_close(ours.predict(pairs), expected)
    ours.save(tmp_path)
    assert_close(text_oracles.relevance(tmp_path, pairs), expected)


@pytest.mark.full
def test_a_classifier_uses_no_template_as_in_transformers():
    folder = model_folder("qwen3-reranker", CLASSIFIER)
    found = Classifier(folder, **ONE_SIZE)(TEXTS)
    text_oracles.assert_same_scores(found, text_oracles.classes(folder, TEXTS))


@pytest.mark.parametrize(
    ("task", "layout", "message"),
    [
        (Reranker, "qwen2.5", "chat template leaves out .*'query'"),
        (Reranker, "llama-2", "no token 'yes'"),
        (Embedder, "qwen3-reranker", "chat template leaves out .*'user'"),
        (Classifier, "qwen3-reranker", "no trained head"),
    ],
)
def test_a_bare_causal_lm_that_cannot_do_the_job_is_refused(task, layout, message):
    with pytest.raises(ValueError, match=message):
        task(model_folder(layout, CAUSAL))


def test_a_folder_for_the_other_class_is_refused():
    with pytest.raises(ValueError, match="Use Reranker"):
        Embedder(causal_reranker())
    with pytest.raises(ValueError, match="Use Embedder"):
        Reranker(embedder_folder("qwen3-embedding"))


def test_a_template_that_asks_for_the_task_is_refused(tmp_path):
    folder = copy_of(model_folder("qwen2.5"), tmp_path)
    edit(folder, chat_template=ASSISTANT + "{{ task }}")
    with pytest.raises(ValueError, match="variable task"):
        Embedder(folder)


HIDDEN = {"message": {"method": "forward", "method_output_name": "hidden_states"}}


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_LogitScore/config.json", {"true_token_id": 10**6}, "true_token_id"),
        ("1_LogitScore/config.json", {"true_token_id": ...}, "true_token_id"),
        ("1_LogitScore/config.json", {"module_input_name": "scores"}, "module_input_name"),
        (ENCODER, {"modality_config": HIDDEN}, "modality_config"),
        (ENCODER, {"transformer_task": "any-to-any"}, "transformer_task"),
        (ENCODER, {"processing_kwargs": {"text": {"logits_to_keep": 2}}}, "processing_kwargs"),
        (ENCODER, {"processor_kwargs": {"chat_template": None}}, "no chat template"),
    ],
)
def test_what_a_causal_reranker_cannot_follow_is_refused_by_name(file, changes, message, tmp_path):
    edit(folder := copy_of(causal_reranker(), tmp_path), file, **changes)
    with pytest.raises(ValueError, match=message):
        Reranker(folder)


@pytest.mark.full
@pytest.mark.hub(SMOL := "HuggingFaceTB/SmolLM2-135M-Instruct")
def test_published_weights_rerank_and_embed_through_their_template():
    theirs = text_oracles.sentence_model(SMOL, "CrossEncoder")
    theirs.max_seq_length = 64
    found = Reranker(SMOL, max_length=64, **ONE_SIZE).predict(PAIRS)
    np.testing.assert_allclose(found, theirs.predict(PAIRS), 0, 1e-3)
    theirs = text_oracles.sentence_model(SMOL)
    theirs.max_seq_length = 64
    found = Embedder(SMOL, max_length=64, **ONE_SIZE).encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(found, theirs.encode(TEXTS, normalize_embeddings=True), 0, 1e-3)
