"""`SparseEmbedder`, against sentence-transformers' `SparseEncoder`."""

import copy
import functools
import pickle

import numpy as np
import pytest
import scipy.sparse
import text_oracles
from flax import nnx
from retrieval_checkpoints import ENCODER, SETTINGS, copy_of, edit, list_modules, splade, stanford
from text_checkpoints import LONG, TEXTS, checkpoint, classifier
from text_oracles import EXACT

from jaxops.models import AutoModelForMaskedLM, pack
from jaxops.text import (
    Classifier,
    Embedder,
    MultiVectorEmbedder,
    Reranker,
    SparseEmbedder,
    tokenize,
)
from jaxops.text.auto import task_class
from jaxops.text.pipeline import Pipeline

POOLING = "1_SpladePooling/config.json"
BERT = "google-bert/bert-base-uncased"
oracle = functools.partial(text_oracles.sentence_model, kind="SparseEncoder")


@functools.cache
def usual():
    return SparseEmbedder(splade(), **EXACT)


def assert_same(ours, theirs, tolerance=1e-4):
    assert type(ours) is scipy.sparse.csr_array
    assert ours.has_canonical_format
    assert ours.data.all()
    np.testing.assert_allclose(ours.toarray(), theirs.to_dense().numpy(), 0, tolerance, strict=True)


def test_texts_queries_and_documents():
    ours, theirs = usual(), oracle(splade())
    assert task_class(splade()) is SparseEmbedder
    assert (ours.dimension, ours.max_length) == (400, 40)
    for method in "encode", "encode_query", "encode_document":
        assert_same(found := getattr(ours, method)(TEXTS), getattr(theirs, method)(TEXTS))
    assert 0 < found.nnz < 200 * len(TEXTS)
    assert_same(ours.encode(TEXTS[0], prompt="Who? "), theirs.encode(TEXTS[0], prompt="Who? "))
    assert ours.encode([]).shape == (0, 400)


def test_a_call_of_many_chunks_and_batches():
    texts = [f"{'red ' * (i % 7)}{text}".ljust(3000) for i, text in enumerate(TEXTS * 3)]
    ours = SparseEmbedder(splade(), max_batch_tokens=64, **EXACT)
    assert_same(ours.encode(texts), oracle(splade()).encode(texts))


def test_max_active_dims():
    theirs = oracle(splade())
    for count in 1, 7, 1000:
        assert_same(*(x.encode(TEXTS, max_active_dims=count) for x in (usual(), theirs)))
    with pytest.raises(ValueError, match="max_active_dims must be a positive"):
        usual().encode(TEXTS, max_active_dims=0)


@pytest.mark.parametrize("bias", [50, -50])
def test_a_vector_may_have_every_entry_or_none(bias, tmp_path):
    model = AutoModelForMaskedLM.from_pretrained(splade())
    model.cls["predictions"].bias[...] += bias
    (ours := SparseEmbedder(model)).save(tmp_path)
    assert_same(found := ours.encode(TEXTS), oracle(tmp_path).encode(TEXTS))
    assert found.nnz == (bias > 0) * 400 * len(TEXTS)


def test_a_text_that_is_not_finite_is_named_and_spoils_no_other():
    model, texts = AutoModelForMaskedLM.from_pretrained(splade()), ["red", "dog " * 9, "cat"]
    table = model.bert.embeddings.position_embeddings.embedding
    table[...] = table[...].at[6].set(np.nan)
    ours = SparseEmbedder(model)
    assert ours.run(texts, max_active_dims=3).is_finite.tolist() == [True, False, True]
    with pytest.raises(ValueError, match="index 1 gives a result that is not finite"):
        ours.encode(texts)


def test_the_settings_are_followed_and_saved(tmp_path):
    edit((folder := copy_of(splade())) / SETTINGS, max_active_dims=9)
    edit(folder / POOLING, pooling_strategy="sum", activation_function="log1p_relu", chunk_size=4)
    edit(folder / ENCODER, query_length=9, document_length=44)
    ours, theirs = SparseEmbedder(folder, **EXACT), oracle(folder)
    ours.save(tmp_path)
    saved = oracle(tmp_path)
    for method in "encode", "encode_query", "encode_document":
        found = getattr(ours, method)([LONG, "red"])
        for other in theirs, saved:
            assert_same(found, getattr(other, method)([LONG, "red"]))


def test_a_bare_masked_lm_takes_the_maximum():
    folder = checkpoint("ForMaskedLM", family="roberta")
    assert_same(SparseEmbedder(folder, **EXACT).encode(TEXTS), oracle(folder).encode(TEXTS))


@pytest.mark.full
def test_copies():
    expected = oracle(splade()).encode_query(TEXTS[0])
    assert_same(pickle.loads(pickle.dumps(copy.deepcopy(usual()))).encode_query(TEXTS[0]), expected)


@pytest.mark.parametrize("measure", [None, "cosine", "euclidean", "manhattan"])
def test_similarity(measure):
    edit((folder := copy_of(splade())) / SETTINGS, similarity_fn_name=measure)
    ours, theirs = SparseEmbedder(folder), oracle(folder)
    dense = np.maximum(np.random.default_rng(0).standard_normal((5, 30), np.float32) - 0.5, 0)
    dense[1] = 0
    rows, expected = scipy.sparse.csr_array(dense), theirs.similarity(dense, dense).numpy()
    one = scipy.sparse.csr_array(dense[2])
    for sides, part in [
        ((rows, rows), np.s_[:]),
        ((rows, dense[:2]), np.s_[:, :2]),
        ((one, rows), np.s_[2:3]),
        (([one], dense[3]), np.s_[2:3, 3:4]),
        ((rows[:0], rows), np.s_[:0]),
        ((rows, []), np.s_[:, :0]),
    ]:
        np.testing.assert_allclose(ours.similarity(*sides), expected[part], 0, 1e-5, strict=True)
    with pytest.raises(ValueError, match="vectors of one length"):
        ours.similarity(rows, dense.T)


def test_gradients_of_packed_texts():
    model = AutoModelForMaskedLM.from_pretrained(splade(), implementation="xla")
    packed = pack(tokenize(model, TEXTS[:3], 40)[0], 96)

    @nnx.jit
    @nnx.grad
    def gradients(pipeline):
        return (packed.per_text(pipeline(*packed[:2], max_texts=4)) ** 2).sum()

    theirs = oracle(splade()).train()
    theirs[0].eval()
    (theirs(theirs.preprocess(TEXTS[:3]))["sentence_embedding"] ** 2).sum().backward()
    found = gradients(Pipeline.from_model(model, "SparseEncoder"))["model"]["bert"]["embeddings"]
    expected = theirs[0].model.bert.embeddings.word_embeddings.weight.grad
    np.testing.assert_allclose(found["word_embeddings"]["embedding"][...], expected, 1e-4, 1e-3)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (POOLING, {"pooling_strategy": "mean"}),
        (POOLING, {"activation_function": "gelu"}),
        (SETTINGS, {"max_active_dims": 0}),
        (SETTINGS, {"similarity_fn_name": "maxsim"}),
        (ENCODER, {"transformer_task": "feature-extraction"}),
        (ENCODER, {"query_expansion": {"strategy": "fixed", "length": 8}}),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(file, changes):
    edit((folder := copy_of(splade())) / file, **changes)
    with pytest.raises(ValueError, match=next(iter(changes))):
        SparseEmbedder(folder)


def test_modules_that_we_lack_are_refused_by_name(tmp_path):
    list_modules(tmp_path, {"": "sentence_transformers.models.Router"})
    edit(tmp_path / SETTINGS, model_type="SparseEncoder")
    with pytest.raises(ValueError, match="Router"):
        task_class(tmp_path)(tmp_path)
    names = "models.Transformer", "models.Pooling", "sparse_encoder.models.SparseAutoEncoder"
    types = (f"sentence_transformers.{name}" for name in names)
    list_modules(folder := copy_of(checkpoint()), dict(zip(("", "1", "2"), types, strict=True)))
    edit(folder / SETTINGS, model_type="SparseEncoder")
    with pytest.raises(ValueError, match="SparseAutoEncoder"):
        SparseEmbedder(folder)


@pytest.mark.parametrize("wrong", [Embedder, MultiVectorEmbedder, Reranker, Classifier])
def test_the_wrong_class_names_the_right_one(wrong):
    with pytest.raises(ValueError, match="Use SparseEmbedder"):
        wrong(splade())


def test_other_checkpoints_are_refused():
    with pytest.raises(ValueError, match="Use MultiVectorEmbedder"):
        SparseEmbedder(stanford())
    for folder in checkpoint(), classifier("score"):
        with pytest.raises(ValueError, match="no trained"):
            SparseEmbedder(folder)


@pytest.mark.full
@pytest.mark.hub(BERT)
def test_a_sparse_encoder_made_from_bert(tmp_path):
    (theirs := oracle(BERT)).save(str(tmp_path), create_model_card=False)
    for name in tmp_path, BERT:
        assert_same(SparseEmbedder(name, **EXACT).encode(TEXTS), theirs.encode(TEXTS), 2e-4)
