"""Every stored tensor and label reaches the model, or the user is told."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from folders import assert_same_parameters, edit_config, put_tensors, save_pickle, take_tensors
from tiny_deberta import IDS, V3, assert_trees_close, ours, run, theirs

from jaxops.models import (
    DebertaConfig,
    DebertaForMaskedLM,
    DebertaForSequenceClassification,
    DebertaLayer,
    DebertaModel,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
load = DebertaForSequenceClassification.from_pretrained
NLI = "cross-encoder/nli-deberta-v3-xsmall"
WORDS, DECODER = "deberta.embeddings.word_embeddings.weight", "cls.predictions.decoder."


def assert_as_in_transformers(folder, head, **options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    oracle = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    model = {"ForMaskedLM": DebertaForMaskedLM}.get(head, DebertaForSequenceClassification)
    model = model.from_pretrained(folder, implementation="xla", **options)
    assert_trees_close(run(model, IDS).logits, oracle(torch.tensor(IDS)).logits.detach(), 1e-4)
    return model


TIES = {
    "own weight": lambda t: t | {DECODER + "weight": t[WORDS][::-1].copy()},
    "own bias": lambda t: t | {DECODER + "bias": t["cls.predictions.bias"] + 1},
    "equal copy": lambda t: t | {DECODER + "weight": t[WORDS]},
    "decoder alone": lambda t: {n.replace(WORDS, DECODER + "weight"): x for n, x in t.items()},
}


@pytest.mark.parametrize("tie", TIES)
def test_a_masked_lm_takes_the_decoder_that_is_stored(tmp_path, tie):
    theirs("ForMaskedLM").save_pretrained(tmp_path)
    put_tensors(tmp_path, TIES[tie](take_tensors(tmp_path)))
    model = assert_as_in_transformers(tmp_path, "ForMaskedLM")
    assert model.config.tie_word_embeddings == (tie != "own weight")
    model.resize_token_embeddings(22, rngs=nnx.Rngs(0))
    model.save_pretrained(tmp_path / "again")
    assert_as_in_transformers(tmp_path / "again", "ForMaskedLM")


@pytest.mark.parametrize(
    "name", ["deberta.encoder.layer.0.output.dense.lora_A.weight", "crf.transitions", "pooler.gate"]
)
def test_a_tensor_that_is_not_used_is_named(model, folder, name):
    tensors = take_tensors(folder) | {name: np.ones(2)}
    put_tensors(folder, tensors)
    with pytest.warns(UserWarning, match=f"does not use.*: {name}.$") as caught:
        load(folder)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=name):
        DebertaForSequenceClassification.from_state_dict(model.config, tensors)


def test_a_layer_names_only_the_unused_tensors_under_its_prefix(model, folder):
    prefix = "deberta.encoder.layer.0."
    tensors = take_tensors(folder) | {prefix + "gate": np.ones(2)}
    with pytest.warns(UserWarning, match=f": {prefix}gate.$"):
        DebertaLayer.from_state_dict(model.config, tensors, prefix=prefix)


@pytest.mark.parametrize("model_class", [DebertaForSequenceClassification, DebertaLayer])
def test_tensors_in_memory_need_a_config_and_not_its_fields(model, model_class):
    with pytest.raises(TypeError, match=r"Make one with DebertaConfig\("):
        model_class.from_state_dict(model.config.to_dict(), {})


def test_the_head_goes_by_its_stored_shape_where_the_config_has_no_labels(model, folder):
    edit_config(folder, id2label=..., label2id=..., problem_type="multi_label_classification")
    for overrides in {}, {"num_labels": 3}, {"label2id": {"a": 2, "b": 0, "c": 1}}:
        loaded = load(folder, **overrides)
        assert_same_parameters(loaded, model)
        assert loaded.config.to_dict()["problem_type"] == "multi_label_classification"
    assert loaded.config.id2label == {0: "b", 1: "c", 2: "a"}
    with pytest.warns(UserWarning, match="has no classifier"):
        assert load(folder, num_labels=2).classifier.kernel.shape == (32, 2)


@pytest.mark.hub(NLI)
def test_a_real_head_survives_the_loss_of_its_labels(tmp_path):
    from huggingface_hub import hf_hub_download

    (tmp_path / "model.safetensors").symlink_to(hf_hub_download(NLI, "model.safetensors"))
    with open(hf_hub_download(NLI, "config.json")) as file:
        (tmp_path / "config.json").write_text(file.read())
    edit_config(tmp_path, id2label=..., label2id=...)
    ids = np.array([[1, 336, 642, 269, 2342, 5696, 2, 336, 642, 17832, 491, 2]])
    logits = run(load(tmp_path, num_labels=3, implementation="xla"), ids).logits
    np.testing.assert_allclose(logits, [[-4.406, 2.949, 0.193]], atol=2e-3)


@pytest.mark.parametrize(
    "labels", [{"num_labels": 2}, {"id2label": {0: "a", 1: "b"}}, {"label2id": {"a": 0, "b": 1}}]
)
def test_nothing_of_the_old_head_survives_new_labels(folder, labels):
    old = {"problem_type": "regression", "sentence_transformers": {"activation_fn": "x"}}
    edit_config(folder, **old, num_labels=3)
    with pytest.warns(UserWarning, match="has no classifier"):
        fields = load(folder, **labels).config.to_dict()
    assert not old.keys() & fields.keys()
    assert list(fields["id2label"].values()) == list(fields["label2id"])
    assert len(fields["label2id"]) == 2


def test_a_new_head_of_the_same_size_loses_the_old_ones_settings(folder):
    edit_config(folder, problem_type="regression")
    with pytest.warns(UserWarning, match="has no classifier"):
        assert "problem_type" not in load(folder, new_head=True).config.to_dict()


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ({"torch_dtype": "bfloat16"}, "dtype="),
        ({"gradient_checkpointing": True}, "remat=True"),
        ({"output_hidden_states": True}, "it to each call"),
    ],
)
def test_a_keyword_of_transformers_is_not_ignored_in_silence(folder, keyword, advice):
    with pytest.warns(UserWarning, match=f"has no effect on from_pretrained. Pass {advice}"):
        load(folder, **keyword)


@pytest.mark.filterwarnings("error:The checkpoint")
def test_an_encoder_takes_its_words_from_a_decoder_without_a_warning(tmp_path):
    theirs("ForMaskedLM").save_pretrained(tmp_path)
    tensors = take_tensors(tmp_path)
    words = tensors.pop("deberta.embeddings.word_embeddings.weight")
    put_tensors(tmp_path, tensors | {"cls.predictions.decoder.weight": words})
    table = DebertaModel.from_pretrained(tmp_path).embeddings.word_embeddings.embedding
    np.testing.assert_array_equal(table[...], words)


@pytest.mark.parametrize(
    ("stored", "override"),
    [
        ({"hidden_act": "unheard of"}, {"hidden_act": "gelu"}),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, {"id2label": {0: "a", 1: "b", 2: "c"}}),
        ({"pad_token_id": 99}, {"pad_token_id": 0}),
    ],
)
def test_an_override_mends_a_config_before_it_is_judged(model, folder, stored, override):
    edit_config(folder, **stored)
    with pytest.raises(ValueError, match=next(iter(stored))):
        load(folder)
    assert_same_parameters(load(folder, **override), model)


@pytest.mark.parametrize("model_type", ["deberta", "deberta-v2"])
def test_p2p_is_ignored_as_transformers_ignores_it(tmp_path, model_type):
    fields = {"model_type": model_type, "pos_att_type": "c2p|p2c|p2p"}
    theirs("ForSequenceClassification", fields).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="p2p, which is ignored"):
        assert_as_in_transformers(tmp_path, "ForSequenceClassification")


def test_a_misspelt_field_warns_but_a_files_own_fields_do_not():
    with pytest.warns(UserWarning, match="no field 'hiden_size'.* mean 'hidden_size'") as caught:
        DebertaConfig(hiden_size=8)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="no field 'depth'"):
        DebertaConfig(depth=8)
    with pytest.warns(UserWarning, match="'num_label'"):
        dataclasses.replace(DebertaConfig(), num_label=3)
    assert DebertaConfig(**V3, eos_token_id=2, notes="mine").to_dict()["notes"] == "mine"


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "float32"])
def test_auto_is_the_checkpoints_dtype(folder, stored):
    put_tensors(folder, {name: t.astype(stored) for name, t in take_tensors(folder).items()})
    model = load(folder, dtype="auto")
    assert (model.dtype, model.classifier.kernel.dtype) == (stored, jnp.float32)
    assert load(folder, param_dtype="auto").classifier.kernel.dtype == stored


@pytest.mark.parametrize("x64", [False, True])
def test_no_dtype_means_float32(folder, x64):
    with jax.enable_x64(x64):
        model = load(folder, dtype=None, param_dtype=None)
        assert (model.dtype, model.classifier.kernel.dtype) == (jnp.float32, jnp.float32)


def test_an_old_torch_does_not_unpickle(folder, monkeypatch):
    save_pickle(take_tensors(folder), folder / "pytorch_model.bin")
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(ImportError, match=r"Before torch 2\.6"):
        load(folder)


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: load(folder, rngs=0),
        lambda folder: load(folder).resize_token_embeddings(30, rngs=0),
        lambda _: DebertaModel(DebertaConfig(**V3), rngs=0),
        lambda _: DebertaLayer(DebertaConfig(**V3), rngs=jax.random.key(0)),
        lambda _: ours()(IDS, rngs=0),
    ],
)
def test_a_seed_is_no_rngs(folder, call):
    with pytest.raises(TypeError, match=r"rngs must be an nnx.Rngs.* nnx.Rngs\(seed\)"):
        call(folder)
