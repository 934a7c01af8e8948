"""What only the families with Llama's block have, against transformers."""

import json
import pickle
import shutil
import warnings

import jax
import numpy as np
import pytest
import safetensors.numpy
import text_oracles
from families import DECODERS, IDS, MASK, auto, in_torch, load, saved
from flax import nnx
from text_checkpoints import AWKWARD, NLI, checkpoint
from tiny_deberta import assert_trees_close, parameters, quick_jit, run

from jaxops.models import AutoModel, Predictor, add_lora, pack
from jaxops.text import Classifier, QuestionAnswerer

pytestmark = pytest.mark.filterwarnings("error:The checkpoint", "error:.*has no field")
CLASSIFIER, CAUSAL = "ForSequenceClassification", "ForCausalLM"
GLOBAL, LOCAL = "full_attention", "sliding_attention"
LAST = [23, 8, 23]  # The column of each row's last real token.


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def edited(family, folder, fields, head=""):
    """The checkpoint with these fields, and without what they would state a second time."""
    folder = shutil.copytree(saved(family, head)[1], folder / "edited")
    stored = json.loads((folder / "config.json").read_text())
    kept = {n: x for n, x in stored.items() if n not in ("rope_parameters", "layer_types")}
    (folder / "config.json").write_text(json.dumps(kept | fields))
    return folder


def theirs_from(folder, head=""):
    transformers = pytest.importorskip("transformers")
    return auto(head, transformers).from_pretrained(folder, attn_implementation="eager")


def assert_same_states(model, theirs):
    expected = in_torch(theirs, IDS, MASK).last_hidden_state.detach()
    assert_trees_close(
        run(model, IDS, MASK).last_hidden_state[MASK != 0], expected[MASK != 0], 1e-4
    )


def assert_read_and_saved_as_in_transformers(folder, again):
    model = AutoModel.from_pretrained(folder, implementation="xla")
    model.save_pretrained(again)
    assert AutoModel.from_pretrained(again).config == model.config
    assert_same_states(model, theirs := theirs_from(folder))
    states = (in_torch(m, IDS).last_hidden_state.detach() for m in (theirs_from(again), theirs))
    np.testing.assert_allclose(*states, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        full("llama", {"is_causal": False, "sliding_window": 2, "rope_theta": 50}),
        ("mistral", {"is_causal": False}),
        full("mistral", {"sliding_window": None, "attention_bias": True}),
        full("mistral", {"layer_types": [GLOBAL]}),
        full("qwen2", {"use_sliding_window": False}),
        full("qwen2", {"layer_types": [LOCAL, GLOBAL], "sliding_window": 1}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 1000000}),
        ("gemma3_text", {"use_bidirectional_attention": False, "sliding_window_pattern": 2}),
        full("gemma3_text", {"use_bidirectional_attention": False, "is_causal": False}),
        full(
            "gemma3_text",
            {"layer_types": [LOCAL, GLOBAL], "rope_theta": 50.0, "rope_local_base_freq": 9.0}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        (
            "gemma3_text",
            {
                "layer_types": [GLOBAL, LOCAL],
                "rope_parameters": {
                    GLOBAL: {"rope_type": "yarn", "factor": 2.0, "rope_theta": 30.0},
                    LOCAL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 7.0},
                },
            },
        ),
    ],
)
def test_a_config_is_read_and_saved_as_in_transformers(family, fields, tmp_path):
    assert_read_and_saved_as_in_transformers(edited(family, tmp_path, fields), tmp_path / "again")


# What published files state, in their own spelling.
OLD = {"torch_dtype": "bfloat16", "use_cache": True, "attention_dropout": 0.0, "rope_scaling": None}
PUBLISHED = {
    "Qwen3-0.6B": {
        **{"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "head_dim": 128},
        **{"num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 3072},
        **{"max_window_layers": 28, "sliding_window": None, "use_sliding_window": False},
        **{"rope_theta": 1000000, "tie_word_embeddings": True, "eos_token_id": 151645},
    },
    "EmbeddingGemma": {
        **{"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 768, "head_dim": 256},
        **{"num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 1152},
        **{"_sliding_window_pattern": 6, "sliding_window": 512, "rope_local_base_freq": 10000.0},
        **{"use_bidirectional_attention": True, "hidden_activation": "gelu_pytorch_tanh"},
        **{"attn_logit_softcapping": None, "final_logit_softcapping": None, "rope_theta": 1e6},
    },
    "EuroBERT-610m": {
        **{"model_type": "eurobert", "hidden_size": 1152, "head_dim": 64, "rope_theta": 250000},
        **{"num_attention_heads": 18, "num_key_value_heads": 6, "intermediate_size": 4096},
        **{"clf_pooling": "late", "hidden_dropout": 0.0, "pretraining_tp": 1},
        **{"mask_token": "<|mask|>", "pad_token": "<|end_of_text|>"},
    },
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_transformers_tensors(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    fields = OLD | PUBLISHED[name] | {"num_hidden_layers": 6}
    model = nnx.eval_shape(lambda: AutoModel.from_config(fields, rngs=nnx.Rngs(0)))
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**fields))
    names = model._checkpoint_class(model.config, {})
    assert {
        names.name_of(path): x.shape[:: -1 if path[-1] == "kernel" else 1]
        for path, x in parameters(model).items()
    } == {name: x.shape for name, x in theirs.state_dict().items()}
    kinds = [LOCAL if model.config.is_local(layer) else GLOBAL for layer in range(6)]
    assert kinds == getattr(theirs.config, "layer_types", [GLOBAL] * 6)


ORIGINAL = {"original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 2.5] * 16, "long_factor": [9.0] * 32}


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 500},
        {"rope_parameters": {"rope_theta": 70.0}, "rope_theta": 5.0},
        {"rope_parameters": {"rope_theta": 70.0}, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_scaling": LLAMA3 | ORIGINAL, "rope_theta": 500000.0},
        {"rope_parameters": LLAMA3 | {"rope_theta": 900.0}},
        {"rope_parameters": YARN | ORIGINAL},
        {"rope_scaling": YARN | ORIGINAL, "original_max_position_embeddings": 64},
        {"rope_scaling": YARN | ORIGINAL | {"factor": None, "truncate": False}},
        {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.5}},
        {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
        {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": LONGROPE | ORIGINAL},
    ],
)
def test_rotary_kinds_in_both_spellings(fields):
    transformers = pytest.importorskip("transformers")
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    fields = fields | {"hidden_size": 128, "num_attention_heads": 2}
    config = type(load("llama").config)(**fields)
    for stated in fields, config.to_dict():
        theirs = rotary(transformers.LlamaConfig(**json.loads(json.dumps(stated))))
        np.testing.assert_allclose(config.rope.frequencies, theirs.inv_freq, rtol=2e-6)
        assert config.rope.scale == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    ("keywords", "base", "factor"),
    [
        ({"rope_theta": 7.0}, 7, 3),
        ({"rope_scaling": None}, 70, 1),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 70, 2),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 9.0}}, 9, 1),
    ],
)
def test_a_keyword_displaces_the_other_spelling(keywords, base, factor, tmp_path):
    stored = {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 70.0}}
    rope = AutoModel.from_pretrained(edited("llama", tmp_path, stored), **keywords).config.rope
    np.testing.assert_allclose(rope.frequencies, base ** -(np.arange(8) / 8) / factor)


@pytest.mark.full
def test_a_keyword_displaces_the_stored_layer_types():
    theirs = saved("qwen2", max_window_layers=0)[0]
    assert_same_states(load("qwen2", max_window_layers=0), theirs)


def test_a_kind_that_depends_on_length_holds_until_it_would_act(tmp_path):
    folder = edited("llama", tmp_path, {"rope_scaling": {"type": "dynamic", "factor": 2.0}})
    model, longer = AutoModel.from_pretrained(folder, implementation="xla"), np.tile(IDS[:1], 2)
    expected = in_torch(theirs_from(folder), IDS[:1]).last_hidden_state.detach()
    packed = run(model, longer, np.repeat([[1, 2]], 24, axis=1)).last_hidden_state
    assert_trees_close(packed[:, 24:], expected, 1e-4)
    with pytest.raises(ValueError, match=r"positions for 24 tokens.* a text of 25"):
        model(longer[:, :25])
    assert np.isnan(run(model, longer[:, :25]).last_hidden_state[0, -1]).all()
    with pytest.raises(ValueError, match="has 25 tokens, but the model has 24 positions"):
        Predictor(model)([longer[0, :25]])


@pytest.mark.parametrize("pad_token_id", [0, full(None)])
def test_a_classifier_pools_the_last_token_that_is_not_the_paddings(pad_token_id):
    theirs, folder = saved("qwen3", CLASSIFIER, pad_token_id=pad_token_id)
    model = auto(CLASSIFIER).from_pretrained(folder, implementation="xla")
    texts = [[5, 6, 0], [0, 0], [7, 0, 8], [9], [0, 4, 0, 0]]
    torch = pytest.importorskip("torch")
    expected = np.concatenate([theirs(torch.tensor([text])).logits.detach() for text in texts])
    assert_trees_close(np.asarray(Predictor(model)(texts)), expected, 1e-4)
    ids, mask = np.full((2, 5, 6), 3) * [[[1]], [[0]]]
    for row, text in enumerate(texts):
        columns = slice(-len(text), None) if row % 2 else slice(len(text))
        ids[row, columns], mask[row, columns] = text, 1
    assert_trees_close(run(model, ids, mask).logits, expected, 1e-4)


@pytest.mark.parametrize(
    ("pooling", "stated"), [("bos", "classifier_pooling"), ("mean", "clf_pooling")]
)
@pytest.mark.full
def test_euroberts_other_poolings_under_either_name(pooling, stated, tmp_path):
    theirs, original = saved("eurobert", CLASSIFIER, classifier_pooling=pooling)
    folder = shutil.copytree(original, tmp_path / "copy")
    stored = json.loads((folder / "config.json").read_text())
    stored[stated] = stored.pop("classifier_pooling")
    (folder / "config.json").write_text(json.dumps(stored))
    model = auto(CLASSIFIER).from_pretrained(folder, implementation="xla")
    expected = in_torch(theirs, IDS[:2], MASK[:2]).logits.detach()
    assert_trees_close(run(model, IDS[:2], MASK[:2]).logits, expected, 1e-4)


@pytest.mark.full
def test_euroberts_tied_decoder_keeps_its_bias():
    theirs, folder = saved("eurobert", "ForMaskedLM", tie_word_embeddings=True, mlp_bias=True)
    model = auto("ForMaskedLM").from_pretrained(folder, implementation="xla")
    assert_trees_close(run(model, IDS).logits, in_torch(theirs, IDS).logits.detach(), 1e-4)


def next_logits(theirs):
    return in_torch(theirs, IDS, MASK).logits[range(3), LAST]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {}),
        full("qwen3", {}),
        full("gemma3_text", {"use_bidirectional_attention": False, "final_logit_softcapping": 2.0}),
    ],
)
def test_chosen_tokens_have_transformers_logits_and_gradients(family, fields, tmp_path):
    (theirs, folder), chosen = saved(family, CAUSAL, **fields), [17, 4]
    model = auto(CAUSAL).from_pretrained(folder, implementation="xla")
    expected = next_logits(theirs)
    assert_trees_close(run(model, IDS, MASK).logits, expected.detach(), 1e-4)
    theirs.zero_grad()
    (expected[:, 17] - expected[:, 4]).sum().backward()

    def loss(model):
        logits = model(IDS, MASK).logits
        return (logits[:, 0] - logits[:, 1]).sum(), logits

    model.select_tokens(chosen)
    gradients, logits = quick_jit(nnx.grad(loss, has_aux=True))(model)
    assert_trees_close(logits, expected.detach()[:, chosen], 1e-4)
    nnx.update(model, gradients)
    model.save_pretrained(tmp_path)
    found = theirs_from(tmp_path, CAUSAL)
    assert found.config.architectures == [type(theirs).__name__]
    for (name, parameter), ours in zip(theirs.named_parameters(), found.parameters(), strict=True):
        bound = 2e-4 * max(1, parameter.grad.abs().max())
        np.testing.assert_allclose(ours.detach(), parameter.grad, atol=bound, err_msg=name)


@pytest.mark.parametrize("family", [full("llama"), "qwen3"])
def test_the_other_rows_of_the_output_table_are_not_multiplied(family):
    model = load(family, CAUSAL)
    model.select_tokens(np.array([17, 4]))
    model = pickle.loads(pickle.dumps(model.for_inference()))
    program = jax.jit(lambda model: model(IDS, MASK).logits).lower(model).as_text()
    assert not [line for line in program.splitlines() if "dot_general" in line and "30x" in line]
    expected = next_logits(saved(family, CAUSAL)[0]).detach()[:, [17, 4]]
    texts = [ids[mask != 0] for ids, mask in zip(IDS, MASK, strict=True)]
    assert_trees_close(np.asarray(Predictor(model)(texts)), expected, 1e-4)
    for wrong in [], [30], [-1], [1.5], 3, "yes":
        with pytest.raises(ValueError, match="token_ids must list integers from 0 to 29"):
            model.select_tokens(wrong)
    with pytest.raises(ValueError, match="would leave out 17"):
        model.resize_token_embeddings(17, rngs=nnx.Rngs(0))


@pytest.mark.filterwarnings("ignore:Could not find a config file")
@pytest.mark.full
def test_a_causal_models_adapter_goes_to_peft_and_back(tmp_path):
    peft, model = pytest.importorskip("peft"), load("qwen3", CAUSAL)
    add_lora(model, 2, targets=["all-linear"], rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda x: x + 0.02, nnx.state(model, nnx.Param)))
    model.save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(
        theirs_from(saved("qwen3", CAUSAL)[1], CAUSAL), tmp_path
    )
    ours = auto(CAUSAL).from_pretrained(tmp_path, implementation="xla")
    assert_trees_close(run(ours, IDS, MASK).logits, next_logits(theirs).detach(), 1e-4)


@pytest.mark.parametrize("head", [full(CAUSAL), "ForQuestionAnswering"])
def test_the_encoder_is_found_under_any_head_beside_old_buffers(head, tmp_path):
    theirs, folder = saved("llama", head)[0], edited("llama", tmp_path, {}, head)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors[f"{theirs.base_model_prefix}.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, "f")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert_same_states(AutoModel.from_pretrained(folder, implementation="xla"), theirs.base_model)


def test_a_row_of_many_causal_texts_gives_what_each_gives_alone():
    texts = [np.resize(IDS[index % 3], length) for index, length in enumerate([70, 1, 130, 64, 9])]
    theirs, model = saved("qwen2")[0], load("qwen2")
    ids, mask, spans = pack(texts, 320)
    packed = run(model, ids, mask).last_hidden_state
    for text, flat, (row, start, stop) in zip(texts, Predictor(model)(texts), spans, strict=True):
        alone = in_torch(theirs, text[None]).last_hidden_state[0].detach()
        assert_trees_close([packed[row, start:stop], flat], [alone, alone], 1e-4)


@pytest.mark.parametrize("kind", [full(jax.sharding.AxisType.Auto), jax.sharding.AxisType.Explicit])
def test_weights_are_split_over_devices_and_stay_so(kind):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "model", axis_types=(kind,))

    def by_rows(path, shape):
        return jax.NamedSharding(mesh, jax.P("model") if len(shape) == 2 else jax.P())

    model = load("llama", CAUSAL, sharding=by_rows)
    model.select_tokens([17, 4])
    for leaf in jax.tree.leaves(model.for_inference()):
        assert leaf.addressable_shards[0].data.size == leaf.size // leaf.ndim
    texts = [ids[mask != 0] for ids, mask in zip(IDS, MASK, strict=True)]
    expected = next_logits(saved("llama", CAUSAL)[0]).detach()[:, [17, 4]]
    assert_trees_close(np.asarray(Predictor(model)(texts)), expected, 1e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        (
            "eurobert",
            {"auto_map": {"AutoModel": "EuroBERT/EuroBERT-210m--modeling_eurobert.EuroBertModel"}},
        ),
        ("qwen2", {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}, "is_causal": False}),
    ],
)
def test_remote_code_that_equals_ours_is_accepted_and_not_saved(family, fields, tmp_path):
    AutoModel.from_pretrained(edited(family, tmp_path, fields)).save_pretrained(tmp_path)
    assert "auto_map" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("qwen2", {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}}, "auto_map.*Qwen2Model"),
        ("eurobert", {"auto_map": {"AutoModel": "modeling_jina.Jina"}}, "auto_map.*modeling_jina"),
        ("qwen3", {"model_type": "qwen3_moe"}, "'qwen3_moe' is not supported"),
        ("gemma3_text", {"model_type": "embedding_gemma2"}, "'embedding_gemma2' is not supported"),
        ("qwen3", {"use_bidirectional_attention": True}, "use_bidirectional_attention.*is_causal"),
        ("qwen3", {"is_causal": None}, "is_causal must be true or false"),
        ("eurobert", {"is_causal": True}, "is_causal is true"),
        ("gemma3_text", {"is_causal": True}, "is_causal is true"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "by layer type"),
        ("gemma3_text", {"rope_parameters": {LOCAL: {"rope_type": "ntk"}}}, "rope_type.*'ntk'"),
        ("llama", {"rope_parameters": {GLOBAL: {"rope_theta": 5.0}}}, "the same for all layers"),
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}, "rope_type.*'proportional'"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "needs a positive factor"),
        ("llama", {"rope_scaling": LLAMA3 | {"low_freq_factor": "1"}}, "positive low_freq_factor"),
        ("llama", {"rope_scaling": LONGROPE}, "short_factor of 8 numbers"),
        ("llama", {"rope_scaling": "linear"}, "must be objects"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"head_dim": 15}, "even head dim"),
        ("llama", {"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads must be an integer"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen3", {"layer_types": [LOCAL]}, "no sliding_window is in use"),
        ("qwen2", {"layer_types": [GLOBAL]}, "layer_types must have .* 2 entries"),
        ("qwen3", {"layer_types": ["linear_attention"]}, "layer_types must be a list of"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(family, fields, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        AutoModel.from_pretrained(edited(family, tmp_path, fields))


def test_a_head_that_a_family_lacks_is_refused():
    with pytest.raises(
        ValueError, match=r"no AutoModelForMaskedLM for qwen3.* AutoModelForCausalLM"
    ):
        auto("ForMaskedLM").from_pretrained(saved("qwen3")[1])
    with pytest.raises(ValueError, match="no AutoModelForCausalLM for bert"):
        auto(CAUSAL).from_pretrained(saved("bert")[1])


@pytest.mark.parametrize("family", sorted(DECODERS.keys() - {"llama"}))
def test_fp8_is_refused_by_name(family):
    with pytest.raises(ValueError, match=f'"fp8" is not supported for {family}'):
        load(family).for_inference(precision="fp8")


@pytest.mark.full
def test_a_classifier_takes_rows_that_are_split_over_devices():
    mesh = jax.sharding.Mesh(
        jax.devices("cpu")[:2], "x", axis_types=(jax.sharding.AxisType.Explicit,)
    )
    model = load("gemma3_text", CLASSIFIER)
    with jax.set_mesh(mesh):
        logits = run(model, *jax.device_put((IDS[1:], MASK[1:]), jax.P("x"))).logits
    expected = in_torch(saved("gemma3_text", CLASSIFIER)[0], IDS[1:], MASK[1:]).logits.detach()
    assert_trees_close(logits, expected, 1e-4)


@pytest.mark.full
def test_the_text_classes_classify_and_answer():
    texts, exact = AWKWARD[:4], {"dtype": "float32", "implementation": "xla"}
    folder = checkpoint(CLASSIFIER, NLI, "qwen3", num_key_value_heads=1)
    found = Classifier(folder, **exact)(texts)
    text_oracles.assert_same_scores(found, text_oracles.classes(folder, texts))
    folder = checkpoint("ForQuestionAnswering", (), "qwen3", num_key_value_heads=1)
    expected = [text_oracles.answer(folder, "Who?", text) for text in texts]
    text_oracles.assert_same_spans(QuestionAnswerer(folder, **exact)("Who?", texts), expected)


def test_a_causal_sequence_is_not_split():
    model = load("qwen3")
    model.split_sequence("x")
    with (
        jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], "x")),
        pytest.raises(ValueError, match=r"cannot serve qwen3.* no causal mask"),
    ):
        run(model, IDS)


def test_a_window_that_an_older_transformers_halved_in_saving_is_pointed_out(tmp_path):
    folder = edited("gemma3_text", tmp_path, {"sliding_window": 257})
    with pytest.warns(UserWarning, match="sliding_window = 257 .* 512"):
        model = AutoModel.from_pretrained(folder)
    assert model.config.window == theirs_from(folder).config.sliding_window
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert AutoModel.from_pretrained(folder, sliding_window=512).config.window == 256


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_strict_promotion(family):
    model = load(family).for_inference()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = run(model, IDS, MASK).last_hidden_state
    expected = in_torch(saved(family)[0], IDS, MASK).last_hidden_state.detach().numpy()
    np.testing.assert_allclose(found[MASK != 0], expected[MASK != 0], atol=1e-4)
