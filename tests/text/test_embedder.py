"""`Embedder` against sentence-transformers, on folders that it wrote."""

import json
import shutil

import numpy as np
import pytest
import text_oracles
from text_checkpoints import AWKWARD, LONG, TEXTS, checkpoint, each_tokenizer
from text_oracles import EXACT

from jaxops.text import Embedder

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROMPTS = {"query": "query: ", "document": "This is a "}


@pytest.fixture(scope="module")
def modules():
    return pytest.importorskip("sentence_transformers.sentence_transformer.modules")


@pytest.fixture
def write(modules, tmp_path):
    def write(*rest, family="bert", **options):
        from sentence_transformers import SentenceTransformer

        encoder = modules.Transformer(str(checkpoint(family=family)), max_seq_length=40)
        model = SentenceTransformer(modules=[encoder, *rest], device="cpu", **options)
        model.save(str(tmp_path), create_model_card=False)
        return tmp_path

    return write


def check(folder, **options):
    ours = Embedder(folder, **EXACT).encode(TEXTS, **options)
    expected = text_oracles.embeddings(folder, TEXTS, **options)
    np.testing.assert_allclose(ours, expected, 0, 1e-4, strict=True)


@each_tokenizer
def test_a_bare_encoder_gives_its_mean(family):
    check(checkpoint(family=family))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode(write, modules, include_prompt):
    pooling = modules.Pooling(32, MODES, include_prompt=include_prompt)
    check(write(pooling, prompts=PROMPTS, default_prompt_name="query"))


@pytest.mark.parametrize("mode", ["cls", "lasttoken"])
def test_pooling_one_token_leaves_the_tokens_own_vectors_whole(write, modules, mode):
    from sentence_transformers import SentenceTransformer

    check(folder := write(modules.Pooling(32, mode)))
    ours = Embedder(folder, **EXACT).run(TEXTS[:1], output="tokens").answers[0]
    theirs = SentenceTransformer(str(folder), device="cpu")
    expected = theirs.encode(TEXTS[0], output_value="token_embeddings")
    np.testing.assert_allclose(ours, expected, 0, 1e-4)


def test_dense_and_normalize(write, modules):
    import torch

    first, second = modules.Dense(32, 16), modules.Dense(16, 8, False, torch.nn.Identity())
    folder = write(modules.Pooling(32, "cls"), first, second, modules.Normalize())
    check(folder)
    check(folder, truncate_dim=5, normalize_embeddings=True)
    assert Embedder(folder).encode([]).shape == (0, 8)


def test_prompts(write, modules):
    folder = write(modules.Pooling(32, "mean", include_prompt=False), prompts=PROMPTS)
    ours, theirs = Embedder(folder, **EXACT), text_oracles.sentence_model(folder)
    for method, options in [
        ("encode", {}),
        ("encode", {"prompt_name": "document"}),
        ("encode", {"prompt": "red cat "}),
        ("encode_query", {}),
        ("encode_document", {}),
    ]:
        results = (getattr(side, method)(TEXTS, **options) for side in (ours, theirs))
        np.testing.assert_allclose(*results, 0, 1e-4)
    with pytest.raises(ValueError, match=r"prompt_name must be one of .*query.*'title'"):
        ours.encode("red", prompt_name="title")


def test_documents_take_no_prompt_of_another_name(write, modules):
    folder = write(modules.Pooling(32, "mean"), prompts={"passage": "red cat "})
    sides = Embedder(folder, **EXACT), text_oracles.sentence_model(folder)
    np.testing.assert_allclose(*(side.encode_document(TEXTS) for side in sides), 0, 1e-4)


def with_old_files(folder, kinds, **settings):
    shutil.copytree(checkpoint(family="roberta"), folder, dirs_exist_ok=True)
    (folder / "1").mkdir()
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": str(i or ""),
            "type": f"sentence_transformers.models.{x}",
        }
        for i, x in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": False}
    pooling |= {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}
    files = {
        "modules.json": listed,
        "1/config.json": pooling,
        "sentence_bert_config.json": settings,
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder


def test_the_old_spellings(tmp_path):
    check(
        with_old_files(tmp_path, ["Transformer", "Pooling"], max_seq_length=9, do_lower_case=True)
    )


def test_another_module_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"Module 2 of modules\.json is .*\.LSTM"):
        Embedder(with_old_files(tmp_path, ["Transformer", "Pooling", "LSTM"]))


def test_one_text_gives_one_vector_and_a_lone_surrogate_is_no_error():
    ours = Embedder(checkpoint(), **EXACT).encode("red \ud83d cat")
    expected = text_oracles.embeddings(checkpoint(), "red \ufffd cat")
    np.testing.assert_allclose(ours, expected, 0, 1e-4, strict=True)


def test_cutting_warns_once_with_the_count_or_raises():
    texts = [AWKWARD[0], LONG, LONG * 2000]
    with pytest.warns(UserWarning, match="2 texts were cut to max_length, which is 48") as caught:
        ours = Embedder(checkpoint(), **EXACT).encode(texts)
    assert len(caught) == 1
    np.testing.assert_allclose(ours[2], text_oracles.embeddings(checkpoint(), LONG), 0, 1e-4)
    with pytest.raises(ValueError, match="text at index 1 is longer than max_length"):
        Embedder(checkpoint(), too_long="error").encode(texts)
