"""Adapters go to PEFT and come from it, in every family."""

import json
import shutil

import jax
import numpy as np
import pytest
from families import IDS, MASK, auto, each_kind, every_family, in_torch, load, saved
from flax import nnx
from tiny_deberta import result, run

from jaxops._checkpoint.source import Source
from jaxops.models import add_lora

CLASSIFIER = "ForSequenceClassification"
pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file")


@pytest.fixture(scope="module")
def peft():
    return pytest.importorskip("peft")


def base_in_torch(folder, head, **fields):
    transformers = pytest.importorskip("transformers")
    return auto(head, transformers).from_pretrained(folder, attn_implementation="eager", **fields)


def assert_same_outputs(ours, theirs):
    expected = result(in_torch(theirs.eval(), IDS[:2], MASK[:2]))
    for actual, wanted in zip(result(run(ours, IDS[:2], MASK[:2])), expected, strict=True):
        real = MASK[:2] != 0 if actual.shape[:2] == (2, 24) else ...
        np.testing.assert_allclose(actual[real], wanted.detach().numpy()[real], 1e-4, 1e-4)


def as_if_trained(model):
    random = np.random.default_rng(0)
    trained = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda x: x + random.normal(0, 0.05, x.shape), trained))


def check_round_trip(peft, folder, family, head, **options):
    model = load(family, head)
    add_lora(model, 4, 6, **options, rngs=nnx.Rngs(0))
    as_if_trained(model)
    model.save_adapter(folder / "adapter")
    model.save_pretrained(folder / "merged")
    base = base_in_torch(saved(family, head)[1], head)
    theirs = peft.PeftModel.from_pretrained(base, folder / "adapter")
    loaded = auto(head).from_pretrained(folder / "adapter", implementation="xla")
    for ours in loaded, model.for_inference():
        assert_same_outputs(ours, theirs)
    assert_same_outputs(model, base_in_torch(folder / "merged", head))


@every_family
def test_peft_loads_our_adapter_and_merging_changes_nothing(peft, tmp_path, family):
    check_round_trip(peft, tmp_path, family, CLASSIFIER)


@each_kind
@pytest.mark.parametrize("head", ["", "ForTokenClassification", "ForQuestionAnswering"])
@pytest.mark.full
def test_other_heads_with_every_projection_adapted(peft, tmp_path, family, head):
    check_round_trip(peft, tmp_path, family, head, targets=["all-linear"])


def adapter_by_peft(peft, folder, family, base_head, **fields):
    torch = pytest.importorskip("torch")
    base = base_in_torch(saved(family, base_head)[1], CLASSIFIER, num_labels=3)
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", **fields))
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, 0, 0.1)
    theirs.save_pretrained(folder)
    return theirs


@every_family
def test_we_load_pefts(peft, tmp_path, family):
    if family == "distilbert":
        pytest.importorskip("peft", "0.22")  # An earlier one fails on this model's head.
    theirs = adapter_by_peft(peft, tmp_path, family, CLASSIFIER, r=3, target_modules="all-linear")
    assert_same_outputs(auto(CLASSIFIER).from_pretrained(tmp_path, implementation="xla"), theirs)


def test_a_new_head_rslora_and_ranks_by_module(peft, tmp_path):
    patterns = {"rank_pattern": {"value": 2}, "alpha_pattern": {"self.query": 5}}
    theirs = adapter_by_peft(peft, tmp_path, "bert", "", use_rslora=True, **patterns)
    ours = auto(CLASSIFIER).from_pretrained(tmp_path, implementation="xla")
    assert ours.config.num_labels == 3
    trained = sum(x.size for x in jax.tree.leaves(nnx.state(ours, nnx.Param)))
    assert trained == theirs.get_nb_trainable_parameters()[0]
    assert_same_outputs(ours, theirs)


@pytest.mark.parametrize(
    "change",
    [{"use_dora": True}, {"peft_type": "IA3"}, {"bias": "all"}, {"kasa_config": {"b": 1}}]
    + [{"lora_dropout": 1.5}]
    + [{"init_lora_weights": start} for start in ("pissa", "astra")],
)
def test_other_kinds_are_refused_by_name(peft, tmp_path, change):
    adapter_by_peft(peft, tmp_path, "bert", CLASSIFIER)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=f"has {next(iter(change))} = "):
        auto(CLASSIFIER).from_pretrained(tmp_path)


def test_every_setting_of_pefts_is_known_and_another_warns(peft, tmp_path):
    adapter_by_peft(peft, tmp_path, "bert", CLASSIFIER)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_magic": True}))
    with pytest.warns(UserWarning, match=r"cannot follow: use_magic\.$"):
        auto(CLASSIFIER).from_pretrained(tmp_path)


@pytest.mark.parametrize("remat", [False, True])
def test_lora_dropout_acts_in_training_and_is_saved(peft, tmp_path, remat):
    theirs = adapter_by_peft(peft, tmp_path, "bert", CLASSIFIER, lora_dropout=0.25)
    no_other = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = auto(CLASSIFIER).from_pretrained(
        tmp_path, implementation="xla", remat=remat, **no_other
    )
    assert_same_outputs(model, theirs)

    @nnx.jit
    def with_keys(model, seed):
        return model(
            IDS, MASK, deterministic=False, rngs=nnx.Rngs(dropout=jax.random.key(seed))
        ).logits

    assert (with_keys(model, 1) == with_keys(model, 1)).all()
    assert (with_keys(model, 1) != with_keys(model, 2)).all()
    model.train()
    with_own_keys = nnx.jit(lambda model: model(IDS, MASK).logits)
    assert (with_own_keys(model) != with_own_keys(model)).all()
    model.save_adapter(tmp_path / "again")
    assert peft.PeftConfig.from_pretrained(tmp_path / "again").lora_dropout == 0.25


def test_lora_dropout_drops_only_the_updates_inputs():
    model = load("bert")
    model.train()
    add_lora(model, 64, 64, lora_dropout=0.25, rngs=nnx.Rngs(0))
    query = model.encoder.layer[0].attention.self.query
    query.lora_a[...] = query.lora_b[...] = np.eye(64, dtype=np.float32)
    x = np.ones((200, 64), np.float32)
    update = np.asarray(query(x) - x @ query.kernel[...] - query.bias[...][None])
    np.testing.assert_allclose(update, np.where(update > 0.5, 4 / 3, 0), atol=1e-5)
    assert np.mean(update < 0.5) == pytest.approx(0.25, abs=0.02)


def test_an_adapter_is_not_saved_for_a_base_that_was_trained_since(tmp_path):
    model = load("bert")
    model.encoder.layer[0].output.dense.kernel[...] += 1e-4
    add_lora(model, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"have changed since.*Use save_pretrained"):
        model.save_adapter(tmp_path)


def test_one_jitted_step_gives_each_adapter_its_own_base(tmp_path):
    step = jax.jit(lambda model: model)
    for name in "first", "second":
        shutil.copytree(saved("bert")[1], tmp_path / name)
        model = auto("").from_pretrained(tmp_path / name)
        add_lora(model, rngs=nnx.Rngs(0))
        step(model).save_adapter(tmp_path / "adapter")
        fields = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
        assert fields["base_model_name_or_path"] == str(tmp_path / name)


def test_an_adapter_keeps_the_config_that_it_was_trained_with(peft, tmp_path):
    folder, change = saved("modernbert", CLASSIFIER)[1], {"norm_eps": 0.5}
    model = auto(CLASSIFIER).from_pretrained(folder, **change)
    add_lora(model, rngs=nnx.Rngs(0))
    as_if_trained(model)
    model.save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(base_in_torch(folder, CLASSIFIER, **change), tmp_path)
    assert_same_outputs(auto(CLASSIFIER).from_pretrained(tmp_path, implementation="xla"), theirs)


def test_a_resized_vocabulary_is_loaded_but_not_saved_as_an_adapter(peft, tmp_path):
    base = base_in_torch(saved("bert", CLASSIFIER)[1], CLASSIFIER)
    size = base.resize_token_embeddings(base.config.vocab_size + 8).num_embeddings
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    ours = auto(CLASSIFIER).from_pretrained(tmp_path, implementation="xla")
    assert ours.config.vocab_size == size
    assert_same_outputs(ours, theirs)

    model = load("bert", CLASSIFIER)
    model.resize_token_embeddings(size, rngs=nnx.Rngs(0))
    add_lora(model, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"was resized.*Use save_pretrained"):
        model.save_adapter(tmp_path / "ours")


def test_a_masked_lms_own_decoder_goes_both_ways_but_its_own_words_are_refused(peft, tmp_path):
    head = "ForMaskedLM"

    def adapter_with(module):
        config = peft.LoraConfig(modules_to_save=[module])
        theirs = peft.get_peft_model(base_in_torch(saved("bert", head)[1], head), config)
        for parameter in filter(lambda each: each.requires_grad, theirs.parameters()):
            parameter.data.normal_(0, 0.1)
        theirs.save_pretrained(tmp_path / module)
        return theirs

    theirs = adapter_with("decoder")
    auto(head).from_pretrained(tmp_path / "decoder").save_adapter(tmp_path / "again")
    again = auto(head).from_pretrained(tmp_path / "again", implementation="xla")
    base = base_in_torch(saved("bert", head)[1], head)
    for side in theirs, peft.PeftModel.from_pretrained(base, tmp_path / "again"):
        assert_same_outputs(again, side)
    adapter_with("word_embeddings")
    with pytest.raises(ValueError, match="to which the model's decoder is tied"):
        auto(head).from_pretrained(tmp_path / "word_embeddings")


def test_only_the_adapters_and_the_head_are_trained_and_they_start_as_nothing():
    model = load("bert", CLASSIFIER)
    add_lora(model, rngs=nnx.Rngs(0))
    trained = {path[-2:] for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    factors = {(name, f"lora_{x}") for name in ("query", "value") for x in "ab"}
    head = {(name, x) for name in ("dense", "classifier") for x in ("kernel", "bias")}
    assert trained == factors | head
    assert_same_outputs(model, saved("bert", CLASSIFIER)[0])
    frozen, plain = model.for_inference(), load("bert", CLASSIFIER).for_inference()
    assert jax.tree.structure(nnx.state(frozen)) == jax.tree.structure(nnx.state(plain))


def test_merged_weights_are_not_saved_over_their_base(tmp_path):
    shutil.copytree(saved("bert")[1], tmp_path / "base")
    model = auto("").from_pretrained(tmp_path / "base")
    add_lora(model, rngs=nnx.Rngs(0))
    model.save_adapter(tmp_path / "adapter")
    for each in model, model.for_inference(), auto("")._trained(Source(tmp_path / "adapter"), {}):
        with pytest.raises(ValueError, match="is the base of this model's adapter"):
            each.save_pretrained(tmp_path / "adapter" / ".." / "base")


def test_mistakes_are_named(tmp_path):
    model = load("bert")
    with pytest.raises(ValueError, match="the model has no adapters"):
        model.save_adapter(tmp_path)
    with pytest.raises(ValueError, match=r"targets must name .*'query'.* but got \['q_proj'\]"):
        add_lora(model, targets=["q_proj"], rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="rank and alpha must be positive"):
        add_lora(model, 0, rngs=nnx.Rngs(0))
    add_lora(model, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="has adapters already"):
        add_lora(model, rngs=nnx.Rngs(0))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Save into another folder"):
        model.save_adapter(tmp_path)
