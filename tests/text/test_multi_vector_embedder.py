"""`MultiVectorEmbedder`, against sentence-transformers' `MultiVectorEncoder`."""

import copy
import functools
import json
import pickle

import jax
import numpy as np
import pytest
import text_oracles
from retrieval_checkpoints import (
    DOCUMENT_LENGTH,
    ENCODER,
    METADATA,
    QUERY_LENGTH,
    SETTINGS,
    copy_of,
    edit,
    list_modules,
    native_colbert,
    pylate,
    stanford,
)
from text_checkpoints import LONG, TEXTS, checkpoint
from text_oracles import EXACT

from jaxops.models import AutoModel
from jaxops.text import Embedder, MultiVectorEmbedder, Reranker, SparseEmbedder
from jaxops.text.auto import task_class

MASK = "2_MultiVectorMask/config.json"
COLBERT = "colbert-ir/colbertv2.0"
# Markers and masks may stand in a user's text too.
CASES = [TEXTS[0], "", "red, cat: 3.5%! 🙂", "[MASK] <mask> [unused1] [Q] dog [MASK]", LONG]
oracle = functools.partial(text_oracles.sentence_model, kind="MultiVectorEncoder")


@functools.cache
def usual():
    return MultiVectorEmbedder(stanford(), **EXACT)


def assert_same(ours, theirs, texts=CASES, methods=("encode_query", "encode_document"), **options):
    for method in methods:
        found, expected = (getattr(x, method)(texts, **options) for x in (ours, theirs))
        assert len(found) == len(expected)
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, np.asarray(b), 0, 1e-4, strict=True)


def changed(layout, changes):
    folder = copy_of(layout())
    for file, fields in changes.items():
        edit(folder / file, **fields)
    return folder


@pytest.mark.parametrize("layout", [stanford, pylate, native_colbert])
def test_each_layout_is_read_and_saved(layout, tmp_path, recwarn):
    assert task_class(layout()) is MultiVectorEmbedder
    ours, theirs = MultiVectorEmbedder(layout(), **EXACT), oracle(layout())
    assert not [x for x in recwarn if "jaxops" in str(x.message) or "marker" in str(x.message)]
    assert (ours.dimension, ours.max_length) == (8, DOCUMENT_LENGTH)
    assert {len(x) for x in ours.encode_query(CASES)} == {QUERY_LENGTH}
    ours.save(tmp_path)
    for side in ours, oracle(tmp_path), MultiVectorEmbedder(tmp_path, **EXACT):
        assert_same(side, theirs, methods=("encode_query", "encode_document", "encode"))


def expansion(**fields):
    return {"query_expansion": {"strategy": "fixed", "length": 14} | fields}


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        (stanford, {METADATA: {"attend_to_mask_tokens": True, "mask_punctuation": False}}),
        (functools.partial(pylate, "modernbert"), {SETTINGS: {"model_type": "ColBERT"}}),
        (
            functools.partial(pylate, "xlm-roberta"),
            {SETTINGS: {"do_query_expansion": False, "prompts": {"query": "Who? "}}},
        ),
        (
            native_colbert,
            {
                ENCODER: expansion(strategy="min", token=".") | {"query_length": 20},
                MASK: {"skiplist_tasks": "query", "keep_only_token_ids": [2, 3, 9, 20]},
                SETTINGS: {"truncate_dim": 5},
            },
        ),
    ],
    ids=["attended masks", "modernbert", "no expansion", "native"],
)
def test_the_settings_are_followed(layout, changes):
    folder = changed(layout, changes)
    assert_same(MultiVectorEmbedder(folder, **EXACT), oracle(folder))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_lower_case_makes_no_marker_of_a_texts_own_words(family, tmp_path):
    folder = changed(functools.partial(pylate, family), {ENCODER: {"do_lower_case": True}})
    if family == "bert":  # As transformers 4 listed them.
        added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
        edit(folder / "tokenizer_config.json", added_tokens_decoder={x.pop("id"): x for x in added})
    ours, theirs = MultiVectorEmbedder(folder, **EXACT), oracle(folder)
    ours.save(tmp_path)
    for side in ours, oracle(tmp_path):
        assert_same(side, theirs, ["Red[d] = cat[q] "])


@pytest.mark.full
def test_stanfords_defaults():
    folder = without_metadata()
    with pytest.warns(UserWarning, match="has no artifact.metadata"):
        ours = task_class(folder)(folder, **EXACT)
    assert_same(ours, oracle(folder))


@pytest.mark.full
@pytest.mark.parametrize("narrow", [{"dtype": "bfloat16"}, {"precision": "fp8"}])
def test_a_narrow_query_attends_to_no_mask_either(narrow):
    found = MultiVectorEmbedder(stanford(), **narrow).encode_query("red")
    assert found.dtype == np.float32
    assert np.vecdot(found, oracle(stanford()).encode_query("red").numpy()).min() > 0.99


def test_a_calls_options():
    theirs = oracle(stanford())
    assert_same(usual(), theirs, truncate_dim=3)
    assert_same(usual(), theirs, prompt="Who? ")
    assert_same(usual(), theirs, TEXTS[0])
    assert usual().encode_query([]) == []
    with pytest.raises(ValueError, match="task must be"):
        usual().encode("a", task="passage")


@pytest.mark.full
def test_a_call_of_many_chunks_and_batches():
    texts = [f"{'red ' * (i % 7)}{text}".ljust(3000) for i, text in enumerate(TEXTS * 3)]
    ours = MultiVectorEmbedder(stanford(), max_batch_tokens=32, **EXACT)
    assert_same(ours, oracle(stanford()), texts)


def test_a_cut_names_the_length_that_applies():
    with pytest.warns(UserWarning, match=f"1 text was cut .* {QUERY_LENGTH} tokens"):
        usual().encode_query([LONG, "red"])
    strict = MultiVectorEmbedder(stanford(), too_long="error")
    with pytest.raises(ValueError, match=f"index 1 is longer .* {DOCUMENT_LENGTH} tokens"):
        strict.encode_document(["red", LONG])


def test_a_text_that_is_cut_at_its_start_keeps_its_marker():
    (found,) = usual().run(["dog " * 50 + "red " * 27], side="left").answers
    np.testing.assert_allclose(found, oracle(stanford()).encode_document("red " * 27), 0, 1e-4)


def test_max_length_is_that_of_documents(tmp_path):
    ours, theirs = MultiVectorEmbedder(stanford(), max_length=60, **EXACT), oracle(stanford())
    theirs[0].document_length = 60
    ours.save(tmp_path)
    assert_same(ours, theirs)
    assert_same(oracle(tmp_path), theirs)
    assert MultiVectorEmbedder(tmp_path).max_length == 60


def test_a_model_in_memory_keeps_stanfords_projection(tmp_path):
    model, theirs = AutoModel.from_pretrained(stanford()), oracle(stanford())
    model.save_pretrained(tmp_path)
    assert_same(oracle(tmp_path), theirs)
    assert_same(pickle.loads(pickle.dumps(copy.deepcopy(MultiVectorEmbedder(model)))), theirs)


@pytest.mark.parametrize("measure", ["maxsim", "meanmaxsim"])
def test_similarity(measure):
    folder = changed(native_colbert, {SETTINGS: {"similarity_fn_name": measure}})
    ours, theirs, random = MultiVectorEmbedder(folder), oracle(folder), np.random.default_rng(0)
    # Every product is negative, so padding would win if it counted.
    queries = [random.random((n, 8), np.float32) for n in [1, 32, 33, 70] * 6]
    documents = [-random.random((n, 8), np.float32) for n in [1, 32, 33, 5, 9] * 70]
    padded = np.stack([np.pad(x, [(0, 33 - len(x)), (0, 0)]) for x in documents[:5]])
    for sides in (queries, documents), (queries[3], documents[2]), (queries[:2], padded):
        expected = theirs.similarity(*sides).numpy()
        np.testing.assert_allclose(ours.similarity(*sides), expected, 1e-5, strict=True)
    assert ours.similarity([], documents).shape == (0, 350)
    assert ours.similarity(queries, []).shape == (24, 0)
    assert ours.similarity(queries[0], [np.zeros((0, 8))]).tolist() == [[0]]
    with pytest.raises(ValueError, match="vectors of one length"):
        ours.similarity(queries, np.ones((3, 5)))


def test_similarity_follows_the_implementation():
    ours = MultiVectorEmbedder(stanford(), implementation="cuda", devices=jax.devices("cpu")[:1])
    with pytest.raises(RuntimeError, match='max_sim: implementation="cuda"'):
        ours.similarity(np.ones((2, 8)), np.ones((3, 8)))


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        (stanford, {METADATA: {"similarity": "l2"}}, "similarity"),
        (stanford, {METADATA: {"interaction": "flipr"}}, "interaction"),
        (stanford, {METADATA: {"query_maxlen": 100}}, "66 positions"),
        (stanford, {METADATA: {"doc_maxlen": 2}}, "document length"),
        (stanford, {"tokenizer_config.json": {"padding_side": "left"}}, "padding_side"),
        (functools.partial(pylate, "deberta-v2"), {}, "DeBERTa"),
        (native_colbert, {ENCODER: expansion(strategy="random")}, "query_expansion"),
        (native_colbert, {ENCODER: expansion(token="[NONE]")}, r"\[NONE\]"),
        (native_colbert, {SETTINGS: {"similarity_fn_name": "xtr"}}, "similarity_fn_name"),
        (checkpoint, {}, "no trained projection"),
        (checkpoint, {"config.json": {"architectures": ["HF_ColBERT"]}}, "no trained projection"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(layout, changes, message):
    with pytest.raises(ValueError, match=message):
        MultiVectorEmbedder(changed(layout, changes))


def test_token_pooling_is_refused_by_name():
    names = "models.Transformer", "multi_vector_encoder.modules.HierarchicalTokenPooling"
    types = (f"sentence_transformers.{name}" for name in names)
    list_modules(folder := copy_of(native_colbert()), dict(zip(("", "1"), types, strict=True)))
    with pytest.raises(ValueError, match="HierarchicalTokenPooling"):
        MultiVectorEmbedder(folder)


@pytest.mark.parametrize(("layout", "file"), [(stanford, METADATA), (pylate, SETTINGS)])
def test_a_key_that_is_new_is_named(layout, file):
    with pytest.warns(UserWarning, match=f"{file} .* tomorrows_key"):
        MultiVectorEmbedder(changed(layout, {file: {"tomorrows_key": 1}}))


def without_metadata():
    (folder := copy_of(stanford())).joinpath(METADATA).unlink()
    return folder


def test_a_dense_embedders_modules_count_only_without_stanfords_projection():
    names = "sentence_transformers.models.Transformer", "sentence_transformers.models.Pooling"
    for folder in (dense := copy_of(checkpoint())), (colbert := without_metadata()):
        list_modules(folder, dict(zip(("", "1_Pooling"), names, strict=True)))
        edit(folder / "1_Pooling/config.json")
    assert task_class(colbert)(colbert).dimension == 8
    with pytest.raises(ValueError, match="Use Embedder"):
        MultiVectorEmbedder(dense)


@pytest.mark.parametrize("wrong", [Embedder, SparseEmbedder, Reranker])
@pytest.mark.parametrize("layout", [stanford, without_metadata, pylate, native_colbert])
def test_the_wrong_class_names_the_right_one(layout, wrong):
    with pytest.raises(ValueError, match="Use MultiVectorEmbedder"):
        wrong(layout())


@pytest.mark.full
@pytest.mark.hub(COLBERT)
@pytest.mark.filterwarnings("error:.*jaxops does not know")
def test_the_published_colbert():
    assert_same(MultiVectorEmbedder(COLBERT, **EXACT), oracle(COLBERT), [*CASES, 3 * LONG])
