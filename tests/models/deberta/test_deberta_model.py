"""The models as Flax modules: packing, dropout, remat, freezing, resizing and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params
from tiny_deberta import EXTRAS, IDS, MASK, V3, assert_trees_close, ours, parameters, quick_jit, run

from jaxops.models import DebertaConfig, DebertaForMaskedLM, DebertaModel, Predictor

CLASSIFIER = "ForSequenceClassification"


def test_new_parameters_are_drawn_as_transformers_draws_them():
    # Each new shape costs a compilation.
    sizes = dict.fromkeys(("vocab_size", "intermediate_size"), 32) | {"position_buckets": 16}
    config = DebertaConfig(**V3 | sizes, initializer_range=0.05, pad_token_id=3)
    model = DebertaForMaskedLM(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    for path, parameter in parameters(model).items():
        value = np.float32(parameter[...])
        assert parameter.dtype == jnp.bfloat16
        if path[-1] in ("scale", "bias"):
            assert (value == (path[-1] == "scale")).all()
        else:
            assert 0.035 < value.std() < 0.065
    assert not model.deberta.embeddings.word_embeddings.embedding[3].any()


@pytest.mark.parametrize("embedding_size", [16, 32])
def test_packed_texts_give_what_they_give_alone(implementation, embedding_size):
    dtype, tolerance = ("float16", 2e-2) if implementation == "cuda" else ("float32", 1e-5)
    fields = EXTRAS | {"num_attention_heads": 1, "embedding_size": embedding_size}
    model = ours(CLASSIFIER, fields, implementation, dtype=dtype)
    mask = np.array([[0] + [1] * 6 + [2] * 6 + [0] * 2 + [3] * 6])
    texts = IDS[:1][mask != 0].reshape(3, 6)
    packed = run(model, IDS[:1], mask, max_texts=4, output_hidden_states=True)
    alone = run(model, texts, output_hidden_states=True)
    assert_trees_close(packed.logits[0], np.pad(alone.logits, [(0, 1), (0, 0)]), tolerance)
    hidden = packed.hidden_states[-1][mask != 0].reshape(3, 6, -1)
    assert_trees_close(hidden, alone.hidden_states[-1], tolerance)


@pytest.mark.parametrize("embedding_size", [16, 32])
def test_a_row_may_be_longer_than_the_absolute_positions(implementation, embedding_size):
    dtype, tolerance = ("float16", 2e-2) if implementation == "cuda" else ("float32", 1e-5)
    sizes = {"max_position_embeddings": 6, "embedding_size": embedding_size}
    model = ours("Model", EXTRAS | sizes | {"num_attention_heads": 1}, implementation, dtype=dtype)
    mask = np.array([[1] * 6 + [2] * 6 + [0] * 3 + [3] * 6, [0] * 8 + [1] * 6 + [0] * 7])
    packed = run(model, IDS, mask).last_hidden_state[mask != 0]
    alone = run(model, IDS[mask != 0].reshape(4, 6)).last_hidden_state
    assert_trees_close(packed.reshape(alone.shape), alone, tolerance)


@pytest.mark.parametrize("embedding_size", [16, 32])
def test_a_text_past_the_absolute_positions_is_an_error_or_nan(implementation, embedding_size):
    sizes = {"max_position_embeddings": 6, "embedding_size": embedding_size}
    fields = EXTRAS | sizes | {"num_attention_heads": 1}
    model = ours(CLASSIFIER, fields, implementation, dtype="float16")
    mask = np.array([[1] * 6 + [2] * 7 + [0] * 8, [1] * 6 + [2] * 6 + [0] * 9])
    with pytest.raises(ValueError, match=r"positions for 6 tokens .* a text of 7"):
        model(IDS, mask)
    logits = run(model, IDS, mask, max_texts=2).logits
    assert np.isnan(logits[0, 1]).all()
    assert np.isfinite(logits[1]).all()


def test_a_classifier_pools_the_first_real_token():
    mask = np.array([[1] * 9 + [0] * 12, [0] * 12 + [1] * 9, [0] * 3 + [2] * 9 + [0] * 9])
    ids = np.stack([np.roll(IDS[0], shift) for shift in (0, 12, 3)])
    logits = run(ours(CLASSIFIER), ids, mask).logits
    assert_trees_close(logits[1:], np.stack([logits[0]] * 2), 1e-5)


@pytest.mark.parametrize(
    "rate", ["hidden_dropout_prob", "attention_probs_dropout_prob", "pooler_dropout", "cls_dropout"]
)
def test_each_dropout_follows_the_mode(rate):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, rate: 0.5}
    model = ours(CLASSIFIER, rates)
    undropped = model(IDS).logits
    dropped = model(IDS, deterministic=False, rngs=nnx.Rngs(0)).logits
    assert not np.allclose(dropped, undropped, atol=1e-3)
    model.train()
    assert_trees_close(model(IDS, deterministic=True).logits, undropped)
    assert_trees_close(model(IDS, rngs=nnx.Rngs(0)).logits, dropped)
    assert not np.allclose(model(IDS).logits, model(IDS).logits, atol=1e-3)


@pytest.mark.parametrize("own_keys", [True, False])
def test_remat_changes_neither_gradients_nor_keys(own_keys):
    gradient = nnx.grad(lambda model, rngs: model(IDS, rngs=rngs).last_hidden_state[..., 0].sum())

    @quick_jit
    def step(model, rngs):
        return gradient(model, rngs), nnx.state((model, rngs), nnx.RngCount)

    def run_step(remat):
        model = ours(fields={"hidden_dropout_prob": 0, "pos_att_type": None}, remat=remat)
        model.train()
        return step(model, None if own_keys else nnx.Rngs(1))

    gradients, counts = run_step(remat=True)
    assert sum(jax.tree.leaves(counts)) == 1
    assert_trees_close((gradients, counts), run_step(remat=False), 1e-4)


def test_remat_recomputes_a_model_that_a_function_closes_over():
    model = ours(remat=True)
    gradient = jax.grad(lambda x: model(inputs_embeds=x).last_hidden_state.sum())
    assert "prevent_cse=True" in str(jax.make_jaxpr(gradient)(jnp.ones((1, 4, 32))))
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model))


@pytest.mark.parametrize("fields", [{}, {"model_type": "deberta", "pos_att_type": "c2p"}])
def test_for_inference_gives_the_same_without_the_relative_table(fields):
    model = ours(CLASSIFIER, fields)
    model.train()
    frozen = model.for_inference()
    frozen.deberta.encoder.rel_embeddings.embedding[...] *= np.nan
    expected = run(model, IDS, MASK, deterministic=True)
    assert_trees_close(run(frozen, IDS, MASK), expected, 1e-5)
    assert not model.dropout.deterministic
    with pytest.raises(ValueError, match=r"for_inference\(\) cannot be trained"):
        frozen(IDS, deterministic=False)


def test_for_inference_projects_in_one_matmul():
    program = jax.make_jaxpr(ours().for_inference().__call__)(np.ones((2, 1025), np.int32))
    assert "f32[2,1025,96]" in str(program)


@pytest.mark.parametrize("replaced", ["before", "after"])
def test_for_inference_calls_a_replaced_matmul(replaced):
    def negate_values(model):
        projection = model.encoder.layer[0].attention.self.value_proj
        projection.dot_general = lambda *args, **options: -jax.lax.dot_general(*args, **options)
        return model

    negated = ours()
    negated.encoder.layer[0].attention.self.value_proj.kernel[...] *= -1
    if replaced == "before":
        frozen = negate_values(ours()).for_inference()
    else:
        frozen = negate_values(ours().for_inference())
    assert_trees_close(run(frozen, IDS, MASK), run(negated, IDS, MASK), 1e-5)


def test_for_inference_casts_only_the_copy():
    model = ours(dtype=jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model.for_inference())} == {"bfloat16"}
    assert {parameter.dtype.name for parameter in parameters(model).values()} == {"float32"}


def test_outputs_survive_a_serialised_export():
    pytest.importorskip("flatbuffers")
    model, ids = ours(CLASSIFIER).for_inference(), np.int32(IDS)
    exported = jax.export.export(jax.jit(lambda ids: model(ids)))(ids)
    assert_trees_close(
        jax.export.deserialize(exported.serialize()).call(ids), run(model, ids), 1e-5
    )


@pytest.mark.parametrize("size", [10, 25])
def test_resizing_keeps_the_old_words(size, tmp_path):
    model, ids = ours("ForMaskedLM"), IDS % 10
    before = run(model, ids).logits
    model.resize_token_embeddings(size, rngs=nnx.Rngs(0))
    model.save_pretrained(tmp_path)
    loaded = DebertaForMaskedLM.from_pretrained(tmp_path, implementation="xla")
    after = run(loaded, ids).logits
    assert after.shape[-1] == model.deberta.config.vocab_size == size
    assert_trees_close(after[..., :20], before[..., :size], 1e-5)
    assert loaded.config == model.config


@pytest.mark.parametrize("fields", [{}, {"embedding_size": 16}])
def test_an_id_outside_the_vocabulary_spoils_only_its_row(fields):
    ids = np.array([[1, 20, 2], [1, -1, 2], [1, 2, 99]])
    hidden = run(ours(fields=fields), ids, ids != 99).last_hidden_state
    assert np.isnan(hidden[:2]).all()
    assert np.isfinite(hidden[2]).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_ids": None}, ValueError, "exactly one of input_ids and inputs_embeds"),
        ({"inputs_embeds": np.ones((2, 21, 16))}, ValueError, "exactly one of"),
        ({"input_ids": None, "inputs_embeds": np.ones((2, 21, 32))}, ValueError, r"\[B, S, 16\]"),
        ({"input_ids": IDS[0]}, ValueError, r"input_ids must have shape \[B, S\]"),
        ({"input_ids": np.float32(IDS)}, TypeError, "input_ids must be integers"),
        ({"input_ids": IDS + 2**32}, ValueError, "input_ids .*int32"),
        ({"input_ids": np.ones((1, 25), int)}, ValueError, "absolute positions for 24 tokens"),
        ({"attention_mask": MASK[:1]}, ValueError, "attention_mask must have shape"),
        ({"attention_mask": np.float32(MASK)}, TypeError, "attention_mask must be bool or integer"),
        ({"token_type_ids": MASK[:, :3]}, ValueError, "token_type_ids must have shape"),
        ({"position_ids": MASK[:, :3]}, ValueError, "position_ids must have shape"),
        ({"max_texts": 0}, ValueError, "max_texts must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    model = ours(CLASSIFIER, EXTRAS)
    with pytest.raises(error, match=message):
        model(**{"input_ids": IDS} | arguments)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"config": V3}, TypeError, "config must be a jaxops.models.DebertaConfig"),
        ({"dtype": "int8"}, TypeError, "dtype must be float32"),
        ({"implementation": "triton"}, ValueError, "implementation must be"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        DebertaModel(**{"config": DebertaConfig(**V3)} | options, rngs=nnx.Rngs(0))


def test_more_texts_than_max_texts_are_an_error_or_nan():
    model, mask = ours(CLASSIFIER), np.array([[1] * 7 + [2] * 7 + [3] * 7, [1] * 10 + [2] * 11])
    with pytest.raises(
        ValueError, match="max_texts is 2, but attention_mask numbers texts up to 3"
    ):
        jax.jit(lambda ids: model(ids, mask, max_texts=2))(IDS)
    logits = run(model, IDS, mask, max_texts=2).logits
    assert np.isnan(logits[0]).all()
    assert np.isfinite(logits[1]).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_copy_outlives_its_original(dtype):
    model = ours(CLASSIFIER, dtype=dtype, param_dtype=dtype)
    frozen, predictor = model.for_inference(), Predictor(model, [(1, 21)])
    expected = run(model, IDS).logits
    for leaf in jax.tree.leaves(model):
        leaf.delete()  # As a step does that is given them as donations.
    assert_trees_close(run(frozen, IDS).logits, expected, 3e-2)
    assert_trees_close(np.stack(predictor(IDS)), expected, 3e-2)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("head", [CLASSIFIER, "ForMaskedLM", "ForQuestionAnswering"])
@pytest.mark.parametrize("param_dtype", ["float32", "bfloat16"])
def test_no_gradient_is_summed_in_16_bits(head, param_dtype):
    model = ours(head, EXTRAS, dtype="bfloat16", param_dtype=param_dtype)
    model.train()
    gradient = nnx.grad(lambda model: jax.tree.leaves(model(IDS, MASK))[0].sum())
    program = jax.make_jaxpr(gradient)(model).jaxpr
    sums = [e for e in equations(program) if e.primitive.name in ("reduce_sum", "scatter-add")]
    narrow = [e for e in sums if e.outvars[0].aval.dtype == jnp.bfloat16]
    assert sums
    # Each pooled token is scattered to a place of its own, which adds nothing up.
    assert [e for e in narrow if e.outvars[0].aval.size != e.invars[0].aval.size] == []


def test_a_bias_gradient_over_many_tokens():
    ids = np.random.default_rng(0).integers(20, size=(512, 24))
    gradient = quick_jit(nnx.grad(lambda model: model(ids).last_hidden_state[..., 0].sum()))
    narrow, exact = (
        gradient(ours(dtype=dtype))["encoder"]["layer"][0]["attention"]["self"]["value_proj"]
        for dtype in ("bfloat16", "float32")
    )
    error = np.linalg.norm(narrow["bias"][...] - exact["bias"][...])
    assert error < 0.02 * np.linalg.norm(exact["bias"][...])


def test_a_traced_model_traces_one_layer_and_draws_the_same_parameters():
    def build(layers):
        config = DebertaConfig(**V3 | {"num_hidden_layers": layers})
        return lambda: nnx.state(DebertaModel(config, rngs=nnx.Rngs(0)), nnx.Param)

    short, long = (len(jax.make_jaxpr(build(layers))().eqns) for layers in (1, 9))
    assert long - short <= 8
    assert_trees_close(quick_jit(build(2))(), build(2)(), 1e-7)
