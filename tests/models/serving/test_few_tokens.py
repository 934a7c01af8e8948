"""A `Predictor` runs a model's layers as one call on few tokens, if they fit the kernels."""

import re

import families
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import text_checkpoints
import text_oracles
from flax import nnx

import jaxops
from jaxops._layers.norm import LayerNorm
from jaxops.models import AutoModel, Predictor
from jaxops.ops._gemm import fusion
from jaxops.ops._layer_stack import layer_stack
from jaxops.text import Embedder

MOST_TOKENS = 256
_FITTING = {"num_hidden_layers": 3, "intermediate_size": 96, "max_position_embeddings": 300}
_FIELDS = {
    "distilbert": {"hidden_dim": 96, "max_position_embeddings": 300},
    "qwen2": _FITTING | {"num_attention_heads": 2, "num_key_value_heads": 1},
    "gemma3_text": _FITTING | {"head_dim": 64},
}
_FIELDS |= dict.fromkeys(("llama", "mistral", "eurobert"), _FITTING | {"head_dim": 32})
_QUICK = ("bert", "mpnet", "gte", "modernbert", "qwen3", "gemma3_text")


@pytest.fixture(autouse=True)
def stacks(as_if_on_hopper, monkeypatch):
    """The tokens of each call of the op that has been traced."""
    if not fusion.is_on_hopper():
        pytest.skip("needs an H100 or H200")
    traced, apply = [], layer_stack.apply

    def noting(options, inputs):
        traced.append(inputs["x"].shape[0] * inputs["x"].shape[1])
        return apply(options, inputs)

    monkeypatch.setattr(layer_stack, "apply", noting)
    return traced


def load(family, dtype=jnp.float16, **options):
    theirs, folder = families.saved(family, **_FIELDS.get(family, _FITTING))
    return AutoModel.from_pretrained(folder, dtype=dtype, **options), theirs


def texts_of(*lengths):
    return [np.random.default_rng(length).integers(2, 30, length) for length in lengths]


def assert_matches(results, texts, expected_for):
    for result, ids in zip(results, texts, strict=True):
        expected = expected_for(ids[None])[0]
        assert np.linalg.norm(result - expected) < 0.01 * np.linalg.norm(expected)


def by_transformers(model):
    return lambda ids: families.in_torch(model, ids).last_hidden_state.detach().numpy()


def described(model, capsys):
    jaxops.describe(model)
    return re.search("^layer_stack, .*?: (.*)", capsys.readouterr().out, re.MULTILINE)[1]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[pytest.mark.full] * (family not in _QUICK))
        for family in families.FAMILIES
        if "deberta" not in family
    ],
)
def test_alone_and_packed(family, stacks, capsys):
    ours, theirs = load(family)
    predictor = Predictor(ours, [(1, MOST_TOKENS)])
    for lengths in [1], [33], [MOST_TOKENS], [17, 1, 130, 2, 64, 15]:
        texts = texts_of(*lengths)
        assert_matches(predictor(texts), texts, by_transformers(theirs))
    assert stacks == [MOST_TOKENS]
    assert described(ours, capsys).startswith("fused")


def test_an_embedder(stacks):
    folder, texts = text_checkpoints.checkpoint(), text_checkpoints.AWKWARD[:3]
    embedder, expected = Embedder(folder, dtype="float16"), text_oracles.embeddings(folder, texts)
    np.testing.assert_allclose(embedder.encode(texts[0]), expected[0], atol=0.01)
    np.testing.assert_allclose(embedder.encode(texts), expected, atol=0.01)
    assert stacks


def test_more_tokens_and_plain_calls_take_the_usual_path(stacks):
    ours, _ = load("bert")
    Predictor(ours, [(MOST_TOKENS + 1, 1)])([[3]])
    jax.eval_shape(lambda model: model(np.ones((1, 8), int)), ours.for_inference())
    assert not stacks


class _Saliency(nnx.Module):
    def __init__(self, encoder):
        self.encoder = encoder

    def __call__(self, ids, mask):
        def score(vectors):
            return self.encoder(None, mask, inputs_embeds=vectors).last_hidden_state[..., 0].sum()

        return jax.grad(score)(self.encoder.embeddings.word_embeddings(ids))


def test_a_users_module_may_differentiate_its_encoder(stacks):
    Predictor(_Saliency(load("bert")[0]), [(1, 16)])([[3, 4]])
    assert not stacks


def test_adapters_are_merged(stacks):
    ours, exact = load("qwen3")[0], load("qwen3", jnp.float32)[0]
    for model in ours, exact:
        jaxops.models.add_lora(model, rngs=nnx.Rngs(0))
        trained = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda x: x + 0.05, trained))
    texts = texts_of(9)
    assert_matches(Predictor(ours, [(1, 16)])(texts), texts, lambda x: exact(x).last_hidden_state)
    assert stacks


class _Doubling(LayerNorm):
    def of_projection(self, *arguments, **options):
        return 2 * super().of_projection(*arguments, **options)


def _replace_norm(model):
    model.encoder.layer[1].output.LayerNorm = _Doubling(64, model.settings)


def _replace_projection(model):
    attention = model.encoder.layer[2].attention.self
    attention.key = nnx.Sequential(attention.key, jnp.tanh)


def _replace_activation(model):
    model.encoder.layer[1].intermediate.activation = "relu"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_replace_norm, "a _Doubling stands in place of a LayerNorm"),
        (_replace_projection, "its projections were replaced"),
        (_replace_activation, "its layers differ"),
    ],
)
def test_a_changed_layer_keeps_the_usual_path(change, cause, stacks, capsys):
    ours, exact = load("bert")[0], load("bert", jnp.float32)[0]
    change(ours), change(exact)
    texts = texts_of(9)
    assert_matches(Predictor(ours, [(1, 16)])(texts), texts, lambda x: exact(x).last_hidden_state)
    assert not stacks
    assert described(ours, capsys) == f"separate steps, because {cause}"


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("deberta-v2", {}, "kind of attention"),
        ("bert", {"dtype": jnp.float32}, "float32"),
        ("bert", {"implementation": "xla"}, '"xla"'),
        ("bert", {"hidden_act": "mish"}, "activation mish"),
        ("bert", {"num_attention_heads": 4}, "heads of .* 16"),
    ],
)
def test_describe_says_what_does_not_fit(family, options, cause, stacks, capsys):
    assert re.match(f"separate steps, .*{cause}", described(load(family, **options)[0], capsys))
    assert not stacks


def test_fp8_and_sharded_models_keep_the_usual_path(stacks, capsys):
    ours, _ = load("mpnet", implementation=None if jax.default_backend() == "gpu" else "xla")
    assert "FP8" in described(ours.for_inference(precision="fp8"), capsys)
    Predictor(ours, [(1, 16)], precision="fp8")([[3]])
    if jax.device_count() > 1:
        everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
        ours, _ = load("bert", sharding=lambda *_: everywhere)
        assert "several devices" in described(ours, capsys)
        Predictor(ours, [(1, 16)])([[3]])
    assert not stacks
