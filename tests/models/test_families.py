"""One suite for every family, against transformers."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from families import (
    DECODERS,
    FAMILIES,
    IDS,
    KINDS,
    LONGEST,
    MASK,
    ROTARY_BERTS,
    auto,
    each_kind,
    every_family,
    every_family_and_head,
    in_torch,
    language_model,
    load,
    saved,
)
from flax import nnx
from tiny_deberta import assert_trees_close, filled, quick_jit, result, run

from jaxops.models import AutoModel, DebertaModel, pack

pytestmark = pytest.mark.filterwarnings("error:The checkpoint", "error:.*has no field")
CLASSIFIER = "ForSequenceClassification"


def types_for(family):
    return (IDS % 2) * (family in ("bert", "electra", "nomic_bert"))


def weights_for(array):
    """Random ones on real tokens. transformers would pool the padding of the last row."""
    is_real = MASK if array.ndim > 1 and array.shape[1] == LONGEST else np.array([1, 1, 0])
    noise = np.random.default_rng(1).standard_normal(array.shape).astype(np.float32)
    return (noise.T * is_real.T).T


@every_family_and_head
def test_results_gradients_and_saving(family, head, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs, model = saved(family, head)[0], load(family, head)
    expected = result(in_torch(theirs, IDS, MASK, types_for(family)))
    theirs.zero_grad()
    sum((x * torch.tensor(weights_for(x))).sum() for x in expected).backward()

    def loss(model):
        outputs = result(model(IDS, MASK, types_for(family)))
        return sum((x * weights_for(x)).sum() for x in outputs), outputs

    gradients, outputs = quick_jit(nnx.grad(loss, has_aux=True))(model)
    for ours, other in zip(outputs, expected, strict=True):
        is_real = weights_for(ours) != 0
        np.testing.assert_allclose(ours[is_real], other.detach().numpy()[is_real], atol=1e-4)

    # Saved in place of the parameters, the gradients come back under transformers' names.
    nnx.update(model, gradients)
    model.save_pretrained(tmp_path)
    found, report = auto(head, transformers).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert found.config.architectures == [type(theirs).__name__]
    for (name, parameter), ours in zip(theirs.named_parameters(), found.parameters(), strict=True):
        gradient = np.zeros(parameter.shape) if parameter.grad is None else parameter.grad.numpy()
        bound = 2e-4 * max(1, np.abs(gradient).max())
        np.testing.assert_allclose(ours.detach(), gradient, atol=bound, err_msg=name)


@every_family
def test_packed_texts_give_what_transformers_gives_them_alone(family, implementation):
    dtype, tolerance = ("float16", 5e-2) if implementation == "cuda" else ("float32", 1e-4)
    texts = [IDS[0], IDS[1, :5], IDS[2, :11], IDS[1, 9:10], *IDS[:, 2:]]
    ids, mask, spans = pack(texts, 160)
    model = load(family, CLASSIFIER, dtype=dtype, implementation=implementation).for_inference()
    output = run(model, ids, mask, max_texts=len(texts), output_hidden_states=True)
    for text, (row, start, stop) in zip(texts, spans, strict=True):
        alone = in_torch(saved(family, CLASSIFIER)[0], text[None], output_hidden_states=True)
        ours = (
            [x[row, start:stop] for x in output.hidden_states],
            output.logits[row, mask[row, start] - 1],
        )
        expected = [x[0].detach() for x in alone.hidden_states], alone.logits[0].detach()
        assert_trees_close(ours, expected, tolerance, tolerance)


@each_kind
def test_gradients_in_16_bits_follow_those_in_32(family, implementation):
    def gradients(**options):
        loss = nnx.grad(lambda m: (m(IDS, MASK).logits * weights_for(np.ones((3, 3)))).sum())
        found = quick_jit(loss)(load(family, CLASSIFIER, **options))
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(found)])

    narrow, exact = gradients(dtype="float16", implementation=implementation), gradients()
    assert np.linalg.norm(narrow - exact) < 0.02 * np.linalg.norm(exact)


@every_family
def test_the_longest_text_and_one_token_more(family):
    longer, model = np.tile(IDS[:1], 2)[:, : LONGEST + 1], load(family)
    if family.startswith(("modernbert", *ROTARY_BERTS, *DECODERS)):  # No table to run out of.
        expected = in_torch(saved(family)[0], longer).last_hidden_state.detach()
        return assert_trees_close(run(model, longer).last_hidden_state, expected, 1e-4)
    for mask in None, np.ones_like(longer):
        with pytest.raises(ValueError, match=f"positions for {LONGEST} tokens .* a text of 25"):
            model(longer, mask)


@every_family
def test_attentions_word_vectors_and_the_pooler(family):
    torch = pytest.importorskip("torch")
    theirs, model = saved(family)[0], load(family)
    vectors = theirs.get_input_embeddings()(torch.tensor(IDS[:2])).detach().numpy()
    ours = run(model, None, MASK[:2], inputs_embeds=vectors, output_attentions=True)
    expected = in_torch(theirs, IDS[:2], MASK[:2], output_attentions=True)
    real = MASK[:2] != 0
    assert_trees_close(
        ours.last_hidden_state[real], expected.last_hidden_state.detach()[real], 1e-4
    )
    for weights, other in zip(ours.attentions, expected.attentions, strict=True):
        assert_trees_close(weights.swapaxes(1, 2)[real], other.detach().swapaxes(1, 2)[real], 1e-5)
    if getattr(expected, "pooler_output", None) is None:
        assert ours.pooler_output is None
    else:
        assert_trees_close(ours.pooler_output, expected.pooler_output.detach(), 1e-4)


@every_family
def test_dropout_is_where_transformers_has_it(family, monkeypatch):
    """Each rate is another number, so the two lists of rates must agree."""
    torch = pytest.importorskip("torch")
    names = [
        n
        for n in saved(family)[0].config.to_dict()
        if "dropout" in n and n != "summary_last_dropout"
    ]
    theirs, folder = saved(family, CLASSIFIER, **{n: (i + 1) / 16 for i, n in enumerate(names)})
    expected, found = [], []
    monkeypatch.setattr(
        torch.nn.functional, "dropout", lambda x, p, *_, **__: expected.append(p) or x
    )
    in_torch(theirs.train(), IDS)
    monkeypatch.setattr(nnx.Dropout, "__call__", lambda self, x, **_: found.append(self.rate) or x)
    model = auto(CLASSIFIER).from_pretrained(folder, implementation="xla")
    jax.eval_shape(
        lambda: model(IDS, deterministic=False, output_attentions=True, rngs=nnx.Rngs(0))
    )
    assert sorted(found) == sorted(filter(None, expected))


@pytest.mark.parametrize("family", [*KINDS, "gte", pytest.param("qwen3", marks=pytest.mark.full)])
def test_remat_sharding_and_a_replaced_projection(family):
    def step(model, ids):
        return nnx.grad(lambda m: m(ids, MASK[:2]).last_hidden_state[..., 0].sum())(model)

    mesh = jax.sharding.Mesh(
        jax.devices("cpu")[:2], "x", axis_types=(jax.sharding.AxisType.Explicit,)
    )
    split = jax.NamedSharding(mesh, jax.P("x"))
    whole = jax.NamedSharding(mesh, jax.P())
    model = load(family, remat=True, sharding=lambda _, shape: whole if shape[0] % 2 else split)
    with jax.set_mesh(mesh):
        sharded = quick_jit(step)(model, jax.device_put(IDS[:2], split))
    assert_trees_close(sharded, quick_jit(step)(load(family), IDS[:2]), 1e-3, 1e-4)


@each_kind
def test_replaced_projections_are_called_and_saved_merged(family, tmp_path):
    model = load(family)
    for path, node in list(nnx.iter_modules(model)):
        if type(node) is nnx.Linear:
            sizes, options = (node.in_features, node.out_features), {"use_bias": node.use_bias}
            lora = filled(lambda: nnx.LoRALinear(*sizes, lora_rank=2, **options, rngs=nnx.Rngs(0)))  # noqa: B023
            setattr(dict(nnx.iter_modules(model))[path[:-1]], path[-1], lora)
    model.save_pretrained(tmp_path)
    theirs = pytest.importorskip("transformers").AutoModel.from_pretrained(tmp_path)
    expected = in_torch(theirs, IDS).last_hidden_state.detach()
    assert_trees_close(run(model.for_inference(), IDS).last_hidden_state, expected, 2e-4)


@every_family
def test_resizing(family, tmp_path):
    model = load(family, head := language_model(family))
    model.resize_token_embeddings(33, rngs=nnx.Rngs(0))
    model.save_pretrained(tmp_path)
    theirs = auto(head, pytest.importorskip("transformers")).from_pretrained(tmp_path)
    logits, before = (in_torch(m, IDS).logits.detach() for m in (theirs, saved(family, head)[0]))
    assert logits.shape[-1] == 33
    assert_trees_close(logits[..., :30], before, 1e-4)


@every_family
def test_a_pretrained_checkpoint_gets_a_new_head(family):
    folder = saved(family, language_model(family))[1]
    with pytest.warns(UserWarning, match="has no .*classifier that fits"):
        model = auto(CLASSIFIER).from_pretrained(folder, num_labels=5)
    assert model.classifier.kernel.shape == (64, 5)
    assert AutoModel.from_pretrained(folder).config.hidden_size == 64


@every_family
def test_defaults_and_a_new_model_are_transformers(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    model_type = family.split()[0]
    theirs = transformers.AutoConfig.for_model(model_type).to_dict()
    config_class = type(load(family).config)
    assert config_class(**theirs) == config_class(
        **theirs | config_class(model_type=model_type).to_dict()
    )

    fields = FAMILIES[family] | {"model_type": model_type}
    filled(lambda: AutoModel.from_config(fields, rngs=nnx.Rngs(0))).save_pretrained(tmp_path)
    assert not any(
        transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)[1].values()
    )


@each_kind
def test_the_portable_path_lowers_for_a_tpu(family):
    model = load(family, CLASSIFIER, dtype="bfloat16", implementation=None)
    step = jax.jit(nnx.value_and_grad(lambda m: m(IDS, MASK, deterministic=False).logits.sum()))
    assert "jaxops_" not in "".join(
        line
        for line in step.trace(model).lower(lowering_platforms=("tpu",)).as_text().splitlines()
        if "custom_call" in line
    )


def test_mpnets_buckets_at_every_distance():
    theirs, folder = saved("mpnet", max_position_embeddings=160)
    ids = np.resize(IDS, (1, 150))
    ours = run(AutoModel.from_pretrained(folder, implementation="xla"), ids, output_attentions=True)
    expected = in_torch(theirs, ids, output_attentions=True).attentions[0].detach()
    assert_trees_close(ours.attentions[0], expected, 1e-7, 1e-3)


@pytest.mark.parametrize("family", ["bert", "roberta", "eurobert", "gte"])
def test_a_split_sequence(family):
    model = load(family, CLASSIFIER)
    model.split_sequence("x")
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], "x")):
        logits = run(model, IDS[:2], MASK[:2]).logits
    assert_trees_close(
        logits, in_torch(saved(family, CLASSIFIER)[0], IDS[:2], MASK[:2]).logits.detach(), 1e-4
    )


def test_deberta_keeps_its_classes_and_distilbert_takes_either_name():
    assert type(load("deberta-v2")) is DebertaModel
    for name in ("dropout", "hidden_dropout_prob"):
        config = load("distilbert", **{name: 0.3}).config
        assert config.hidden_dropout_prob == config.to_dict()["dropout"] == 0.3
        assert dataclasses.replace(config, **{name: 0.4}).hidden_dropout_prob == 0.4


@pytest.mark.parametrize(
    "fields",
    [
        {"layer_types": ["sliding_attention", "full_attention"], "global_rope_theta": 50.0},
        {"sliding_window": 1, "rope_scaling": {"rope_type": "default", "rope_theta": 5.0}},
        {"layer_types": None, "global_attn_every_n_layers": 1, "global_rope_theta": 50.0},
        {
            "rope_parameters": {
                "full_attention": {"rope_theta": 50.0},
                "sliding_attention": {"rope_theta": 9.0},
            }
        },
    ],
)
def test_both_spellings_of_modernberts_layers(fields, tmp_path):
    folder = shutil.copytree(saved("modernbert")[1], tmp_path / "copy")
    stored = json.loads((folder / "config.json").read_text()) | {"rope_parameters": None} | fields
    (folder / "config.json").write_text(
        json.dumps({n: v for n, v in stored.items() if v is not None})
    )
    model = AutoModel.from_pretrained(folder, implementation="xla")
    model.save_pretrained(tmp_path / "again")
    for source in folder, tmp_path / "again":
        theirs = pytest.importorskip("transformers").AutoModel.from_pretrained(source)
        assert_trees_close(
            run(model, IDS).last_hidden_state,
            in_torch(theirs, IDS).last_hidden_state.detach(),
            1e-4,
        )


@pytest.mark.parametrize(
    "keywords",
    [{"global_rope_theta": 5.0, "local_rope_theta": 3.0}, {"global_attn_every_n_layers": 1}],
)
def test_a_keyword_overrides_the_other_spelling(keywords):
    expected = in_torch(saved("modernbert", **keywords)[0], IDS).last_hidden_state.detach()
    assert_trees_close(run(load("modernbert", **keywords), IDS).last_hidden_state, expected, 1e-4)


def test_modernberts_tagger_is_no_head_for_questions():
    folder = saved("modernbert", "ForTokenClassification")[1]
    with pytest.warns(UserWarning, match="has no classifier that fits"):
        model = auto("ForQuestionAnswering").from_pretrained(folder)
    assert model.classifier.kernel.shape == (64, 2)


def test_modernberts_own_decoder_starts_as_in_transformers():
    transformers = pytest.importorskip("transformers")
    config = saved("modernbert with biases", "ForMaskedLM")[0].config
    theirs = transformers.AutoModelForMaskedLM.from_config(config).decoder.weight.detach().std()
    ours = auto("ForMaskedLM").from_config(config, rngs=nnx.Rngs(0)).decoder.kernel[...].std()
    np.testing.assert_allclose(ours, theirs, rtol=0.1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported.* bert, .*modernbert"),
        ({}, "None is not supported"),
        ({"model_type": "bert", "auto_map": {"AutoModel": "a.B"}}, "auto_map.* families are bert"),
        ({"model_type": "bert", "is_decoder": True}, "is_decoder"),
        ({"model_type": "distilbert", "is_causal": True}, "is_causal"),
        ({"model_type": "modernbert", "is_causal": True}, "is_causal"),
        ({"model_type": "bert", "transformers_weights": "b.safetensors"}, "transformers_weights"),
        ({"model_type": "roberta", "add_cross_attention": True}, "add_cross_attention"),
        (
            {"model_type": "bert", "position_embedding_type": "relative_key"},
            "position_embedding_type",
        ),
        ({"model_type": "modernbert", "rope_scaling": {"rope_type": "yarn"}}, "rope_type"),
        (
            {"model_type": "modernbert", "layer_types": ["full_attention"], "num_hidden_layers": 2},
            "layer_types",
        ),
        ({"model_type": "distilbert", "n_layers": 1024, "dim": 49152}, "at most .* parameters"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        AutoModel.from_config(fields, rngs=nnx.Rngs(0))
