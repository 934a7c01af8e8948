"""Folders as they were published for remote code, against transformers on the same in its words."""

import json

import numpy as np
import pytest
import safetensors.numpy
from families import IDS, MASK, ROTARY_BERTS, auto, in_torch, load, saved
from flax import nnx
from tiny_deberta import assert_trees_close, result, run

from jaxops.models import AutoModel

pytestmark = pytest.mark.filterwarnings("error:The checkpoint", "error:.*(no field|is ignored)")
CLASSIFIER, LM = "ForSequenceClassification", "ForMaskedLM"
NOMIC_CODE, GTE_CODE = "nomic-ai/nomic-bert-2048--", "Alibaba-NLP/new-impl--"

NOMIC = {
    "model_type": "nomic_bert",
    "auto_map": {
        "AutoConfig": f"{NOMIC_CODE}configuration_hf_nomic_bert.NomicBertConfig",
        "AutoModel": f"{NOMIC_CODE}modeling_hf_nomic_bert.NomicBertModel",
        "AutoModelForMaskedLM": f"{NOMIC_CODE}modeling_hf_nomic_bert.NomicBertForPreTraining",
    },
    **{"n_embd": 64, "n_head": 2, "n_inner": 24, "n_layer": 1, "n_positions": 8192},
    **{"vocab_size": 28, "pad_vocab_size_multiple": 10, "type_vocab_size": 2},
    **{"activation_function": "swiglu", "layer_norm_epsilon": 0.01, "rotary_emb_base": 50},
    **{"rotary_emb_fraction": 1.0, "max_trained_positions": 24, "summary_type": "cls_index"},
    **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop", "summary_first_dropout"), 0.0),
    **dict.fromkeys(("bos_token_id", "rotary_emb_scale_base", "rotary_scaling_factor")),
    **dict.fromkeys(("causal", "mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias", "prenorm"), False),
    **dict.fromkeys(("parallel_block", "rotary_emb_interleaved", "use_rms_norm"), False),
    **dict.fromkeys(("dense_seq_output", "fused_bias_fc", "use_flash_attn", "use_xentropy"), True),
}
NOMIC_MEANS = {"rope_theta": 50.0, "layer_norm_eps": 0.01}
GTE = {
    "model_type": "new",
    "auto_map": {
        "AutoConfig": f"{GTE_CODE}configuration.NewConfig",
        "AutoModel": f"{GTE_CODE}modeling.NewModel",
        "AutoModelForMultipleChoice": f"{GTE_CODE}modeling.NewForMultipleChoice",
    },
    **{"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 30},
    **{"num_hidden_layers": 1, "max_position_embeddings": 8192, "type_vocab_size": 0},
    **{"position_embedding_type": "rope", "layer_norm_type": "layer_norm", "pack_qkv": True},
    **{"rope_scaling": {"factor": 8.0, "type": "ntk"}, "rope_theta": 20, "pad_token_id": 1},
    **dict.fromkeys(("logn_attention_clip1", "logn_attention_scale", "unpad_inputs"), False),
}


def published(folder, original, config, prefixes=("", ""), dropped=()):
    """transformers saves the published names of tensors, but for their prefix."""
    tensors = safetensors.numpy.load_file(original / "model.safetensors")
    native, old = prefixes
    tensors = {n.replace(native, old, 1): x for n, x in tensors.items() if n not in dropped}
    assert any("attn.Wqkv" in name or "attention.qkv_proj" in name for name in tensors)
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check(theirs, folder, head=""):
    """Also that transformers runs what we save."""
    model = auto(head).from_pretrained(folder, implementation="xla")
    model.save_pretrained(again := folder.with_name("again"))
    assert auto(head).from_pretrained(again).config == model.config
    reloaded = auto(head, pytest.importorskip("transformers")).from_pretrained(again)
    (expected,) = result(in_torch(theirs, IDS[:1], MASK[:1]))
    assert_trees_close(result(run(model, IDS[:1], MASK[:1]))[0], expected.detach(), 1e-4)
    assert_trees_close(result(in_torch(reloaded, IDS[:1]))[0].detach(), expected.detach(), 1e-4)
    return model


@pytest.mark.parametrize(
    ("head", "old", "native"),
    [
        ("", {}, {}),
        ("", {"rotary_scaling_factor": 2}, {}),
        (CLASSIFIER, {"activation_function": "geglu"}, {"hidden_act": "gelu"}),
    ],
)
def test_nomics_config_in_gpt2s_words(head, old, native, tmp_path):
    theirs, original = saved("nomic_bert", head, **NOMIC_MEANS, **native)
    folder = published(tmp_path / "a", original, NOMIC | old, ("nomic_bert.", "bert."))
    model = check(theirs, folder, head)
    assert model.config.longest_text == (24 if "rotary_scaling_factor" in old else None)


def test_nomics_pretrained_head_has_no_biases(tmp_path):
    original = saved("nomic_bert", LM, **NOMIC_MEANS)[1]
    theirs = auto(LM, pytest.importorskip("transformers")).from_pretrained(original)
    biases = {n: x for n, x in theirs.named_parameters() if n.endswith(("dense.bias", "ns.bias"))}
    for bias in biases.values():
        bias.data.zero_()
    dropped = (*biases, "cls.predictions.decoder.bias")
    check(theirs, published(tmp_path / "a", original, NOMIC, ("nomic_bert.", "bert."), dropped), LM)


def test_transformers_words_and_keywords_overrule_the_old_ones(tmp_path):
    theirs, original = saved("nomic_bert", **NOMIC_MEANS)
    config = NOMIC | {"rotary_emb_base": 7, "rope_parameters": {"rope_theta": 50.0}}
    with pytest.warns(UserWarning, match="rotary_emb_base = 7 is ignored"):
        check(theirs, published(tmp_path / "a", original, config))
    folder = published(tmp_path / "b", original, NOMIC)
    config = AutoModel.from_pretrained(folder, hidden_dropout_prob=0.25, rope_theta=9.0).config
    assert (config.hidden_dropout_prob, config.rope_theta) == (0.25, 9)


class Parameters(dict):
    """`saved` is cached by its arguments."""

    def __hash__(self):
        return 0


@pytest.mark.parametrize(
    ("head", "old"),
    [("", {}), (CLASSIFIER, {"type_vocab_size": 1}), (LM, {"model_type": "gte"})],
)
def test_gte_under_its_old_name_with_ntk_scaling(head, old, tmp_path):
    linear = Parameters(rope_type="linear", rope_theta=160.0, factor=8 ** (2 / 32))
    types = (GTE | old)["type_vocab_size"]
    theirs, original = saved("gte", head, rope_parameters=linear, type_vocab_size=types)
    check(theirs, published(tmp_path / "a", original, GTE | old, ("gte.", "new.")), head)


def test_the_old_name_has_the_old_base():
    fields = {name: value for name, value in GTE.items() if not name.startswith("rope_")}
    model = nnx.eval_shape(lambda: AutoModel.from_config(fields, rngs=nnx.Rngs(0)))
    np.testing.assert_allclose(model.config.rope.frequencies, 1e4 ** -(np.arange(16) / 16))


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (NOMIC, {"moe_every_n_layers": 2, "num_experts": 8, "activation_function": "gelu"}),
        (NOMIC, {"activation_function": "gelu"}),
        (NOMIC, {"rotary_emb_fraction": 0.5}),
        (NOMIC, {"rotary_emb_interleaved": True}),
        (NOMIC, {"rotary_emb_scale_base": 512}),
        (NOMIC, {"prenorm": True}),
        (NOMIC, {"causal": True}),
        (NOMIC, {"qkv_proj_bias": True}),
        (NOMIC, {"head_dim": 16}),
        (NOMIC, {"auto_map": {"AutoModel": "modeling.NewModel"}}),
        (GTE, {"auto_map": {"AutoModel": "someone/else--modeling.NewModel"}}),
        (GTE, {"auto_map": {"AutoModel": f"{GTE_CODE}modeling.OtherModel"}}),
        (GTE, {"position_embedding_type": "absolute"}),
        (GTE, {"layer_norm_type": "rms_norm"}),
        (GTE, {"logn_attention_scale": True}),
        (GTE, {"rope_scaling": {"type": "ntk", "factor": 2.0, "mixed_b": 0.6}}),
        (GTE, {"rope_scaling": {"type": "ntk"}}),
        (GTE, {"is_causal": True}),
    ],
    ids=lambda fields: fields.get("model_type") or str(fields),
)
def test_another_model_of_the_remote_code_is_refused_by_name(config, changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        AutoModel.from_config(config | changes, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("family", ROTARY_BERTS)
def test_fp8_is_refused_by_name(family):
    with pytest.raises(ValueError, match=f'"fp8" is not supported for {family}'):
        load(family).for_inference(precision="fp8")
