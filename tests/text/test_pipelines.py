"""Each setting of a sentence-transformers folder is followed, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import text_oracles
from flax import nnx
from text_checkpoints import LONG, TEXTS, checkpoint, classifier
from text_oracles import EXACT

from jaxops.models import AutoModel, pack
from jaxops.text import Embedder, Reranker, tokenize
from jaxops.text.auto import task_class
from jaxops.text.pipeline import Pipeline

PAIRS = [("Where is Paris?", text) for text in TEXTS if text]
ENCODER, SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def modules(library):
    return library.sentence_transformer.modules


@pytest.fixture(scope="module")
def saved_embedder(library, modules, tmp_path_factory):
    import torch

    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(checkpoint())),
        modules.Dense(32, 24, module_input_name="token_embeddings"),
        modules.Pooling(24, "mean", include_prompt=False),
        modules.Dropout(0.5),
        modules.Dense(24, 8, activation_function=torch.nn.GELU(), use_residual=True),
        norm := modules.LayerNorm(8),
        modules.Normalize(),
    ]
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    folder = tmp_path_factory.mktemp("embedder")
    model = library.SentenceTransformer(modules=steps, device="cpu", prompts={"query": "query: "})
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def folder(saved_embedder, tmp_path):
    return shutil.copytree(saved_embedder, tmp_path / "copy")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def check(folder):
    found = Embedder(folder, **EXACT).encode(TEXTS)
    np.testing.assert_allclose(found, text_oracles.embeddings(folder, TEXTS), 0, 1e-4, strict=True)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"config_args": {"hidden_act": "relu"}},
        {"config_kwargs": {"layer_norm_eps": 0.5, "trust_remote_code": True}},
        {"config_args": {}, "config_kwargs": {"hidden_act": "relu"}},
        {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 9}},
        {"max_seq_length": 9, "processor_kwargs": {"truncation_side": "left"}},
        {"model_args": {"attn_implementation": "eager"}, "unpad_inputs": False},
    ],
)
def test_the_encoders_settings_are_followed(folder, changes):
    edit(folder / ENCODER, **changes)
    check(folder)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "xlnet"])
def test_they_are_found_under_their_old_names(folder, family):
    (folder / ENCODER).unlink()
    (folder / f"sentence_{family}_config.json").write_text('{"max_seq_length": 7}')
    check(folder)


POOLER = {"text": {"method": "forward", "method_output_name": "pooler_output"}}


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (ENCODER, {"modality_config": POOLER}, "modality_config"),
        (ENCODER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (ENCODER, {"query_length": 8}, "query_length"),
        (ENCODER, {"processing_kwargs": {"text": {"max_length": 5}}}, "processing_kwargs"),
        (ENCODER, {"tokenizer_name_or_path": "another"}, "tokenizer_name_or_path"),
        (ENCODER, {"model_kwargs": {"variant": "fp16"}}, "variant"),
        (SETTINGS, {"similarity_fn_name": "maxsim"}, "similarity_fn_name"),
        (SETTINGS, {"default_prompt_name": "title"}, "default_prompt_name"),
        (SETTINGS, {"model_type": "CrossEncoder"}, "Use Reranker"),
        (SETTINGS, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("4_Dense/config.json", {"module_input_name": "token_embeddings"}, "takes token_embed"),
        ("4_Dense/config.json", {"bias": False}, r"linear\.bias"),
        ("4_Dense/config.json", {"activation_function": "mine.Tanh"}, r"mine\.Tanh"),
        ("2_Pooling/config.json", {"pooling_mode": "attention"}, "attention"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(folder, file, changes, message):
    edit(folder / file, **changes)
    with pytest.raises(ValueError, match=message):
        Embedder(folder)


@pytest.mark.parametrize("file", [ENCODER, SETTINGS, "2_Pooling/config.json"])
def test_a_key_that_is_new_is_named(folder, file):
    edit(folder / file, tomorrows_key=1)
    with pytest.warns(UserWarning, match=f"{file} .* tomorrows_key"):
        Embedder(folder)


def test_a_model_in_memory_must_have_the_config_that_the_folder_asks_for(folder):
    edit(folder / ENCODER, config_args={"hidden_act": "relu"})
    with pytest.raises(ValueError, match="hidden_act"):
        Embedder(AutoModel.from_pretrained(folder))


@pytest.mark.parametrize("measure", [None, "cosine", "dot", "euclidean", "manhattan"])
def test_similarity_and_dimension(folder, measure):
    edit(folder / SETTINGS, similarity_fn_name=measure, truncate_dim=5)
    ours, theirs = Embedder(folder), text_oracles.sentence_model(folder)
    assert ours.dimension == theirs.get_embedding_dimension() == 5
    a, b = np.random.default_rng(0).standard_normal((2, 4, 5), np.float32)
    for sides in (a, b[:3]), (a[0], b), (a, a), (0 * a, b):
        np.testing.assert_allclose(
            ours.similarity(*sides), theirs.similarity(*sides).numpy(), 0, 1e-5, strict=True
        )
    with pytest.raises(ValueError, match="vectors of one length"):
        ours.similarity(a, b.T)


def test_a_saved_embedder_keeps_its_modules_prompts_and_length(folder, tmp_path):
    edit(folder / ENCODER, tokenizer_args={"model_max_length": 30})
    ours, theirs = Embedder(folder, max_length=12, **EXACT), text_oracles.sentence_model(folder)
    ours.prompts["document"] = theirs.prompts["document"] = "red cat "
    theirs.max_seq_length = 12
    ours.save(tmp_path / "saved")
    again = text_oracles.sentence_model(tmp_path / "saved"), Embedder(tmp_path / "saved", **EXACT)
    for side in ours, *again:
        np.testing.assert_allclose(
            side.encode_document(TEXTS), theirs.encode_document(TEXTS), 0, 1e-4
        )


def test_gradients_reach_the_modules_as_in_the_library(saved_embedder):
    pipeline = Pipeline.from_model(AutoModel.from_pretrained(saved_embedder, implementation="xla"))
    packed = pack(tokenize(pipeline.model, TEXTS[:3], 48)[0], 96)

    @nnx.jit
    @nnx.grad
    def gradients(pipeline):
        return packed.per_text(pipeline(*packed[:2], max_texts=4))[:, 0].sum()

    theirs = text_oracles.sentence_model(saved_embedder).eval()
    theirs(theirs.preprocess(TEXTS[:3]))["sentence_embedding"][:, 0].sum().backward()
    found = gradients(pipeline)
    for index in 0, 3:
        expected = theirs[index + 1].linear.weight.grad
        np.testing.assert_allclose(found["steps"][index]["weight"][...], expected, 0, 1e-4)


@pytest.fixture(params=["its own head", "modules"])
def reranker(request, library, modules, tmp_path):
    import torch

    options = {"device": "cpu", "prompts": {"query": "Who? "}, "default_prompt_name": "query"}
    if request.param == "modules":
        steps = [
            modules.Transformer(str(checkpoint())),
            modules.Pooling(32, "mean", include_prompt=False),
            modules.Dense(32, 1, True, torch.nn.Identity(), module_output_name="scores"),
        ]
        model = library.CrossEncoder(modules=steps, activation_fn=torch.nn.Tanh(), **options)
    else:
        model = library.CrossEncoder(str(classifier("score")), **options)
    model.save(str(tmp_path / "reranker"), create_model_card=False)
    edit(tmp_path / "reranker" / ENCODER, max_seq_length=30)
    return tmp_path / "reranker"


def test_a_reranker_follows_its_modules_prompt_and_length(reranker, tmp_path):
    expected, ours = text_oracles.relevance(reranker, PAIRS), Reranker(reranker, **EXACT)
    np.testing.assert_allclose(ours.predict(PAIRS), expected, 0, 1e-4)
    ours.save(tmp_path / "saved")
    np.testing.assert_allclose(text_oracles.relevance(tmp_path / "saved", PAIRS), expected, 0, 1e-5)
    assert task_class(reranker) is Reranker
    with pytest.raises(ValueError, match="Use Reranker"):
        Embedder(reranker)


def test_an_embedders_folder_is_no_reranker(saved_embedder):
    assert task_class(saved_embedder) is Embedder
    with pytest.raises(ValueError, match="no trained"):
        Reranker(saved_embedder)


def test_the_outputs_before_normalizing_and_before_pooling(saved_embedder, library):
    ours, theirs = Embedder(saved_embedder, **EXACT), text_oracles.sentence_model(saved_embedder)
    tokens = theirs.encode(TEXTS, output_value="token_embeddings")
    for found, expected in zip(ours.run(TEXTS, output="tokens").answers, tokens, strict=True):
        np.testing.assert_allclose(found, expected, 0, 1e-4)
    raw = library.SentenceTransformer(modules=list(theirs)[:-1], device="cpu").encode(TEXTS)
    np.testing.assert_allclose(ours.run(TEXTS, output="unnormalized").answers, raw, 0, 1e-4)
    ids = theirs.tokenizer([LONG, "red"])["input_ids"]
    outcome = ours.run(ids)
    np.testing.assert_allclose(outcome.answers, theirs.encode([LONG, "red"]), 0, 1e-4)
    assert (outcome.is_cut.tolist(), outcome.token_counts.tolist()) == ([True, False], [48, 3])
