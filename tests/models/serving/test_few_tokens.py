"""A `Predictor` replays a model as one chain of kernels on few tokens, if it fits the kernels."""

import re
from concurrent.futures import ThreadPoolExecutor

import families
import jax
import jax.numpy as jnp
import numpy as np
import pretend_hopper
import pytest
import retrieval_checkpoints
import text_checkpoints
import text_oracles
from flax import nnx

import jaxops
from jaxops._engine.replay import Replays
from jaxops._engine.transfers import PinnedLaunch
from jaxops._layers.norm import LayerNorm
from jaxops._layers.outputs import EncoderOutput
from jaxops.models import Predictor
from jaxops.ops._gemm import fusion
from jaxops.text import Embedder, MultiVectorEmbedder

MOST_TOKENS = 512
ON_GPU = jax.default_backend() == "gpu"
_FITTING = {"num_hidden_layers": 3, "intermediate_size": 96, "max_position_embeddings": 520}
_FIELDS = {
    "distilbert": {"hidden_dim": 96, "max_position_embeddings": 520},
    "qwen2": _FITTING | {"num_attention_heads": 2, "num_key_value_heads": 1},
    "gemma3_text": _FITTING | {"head_dim": 64},
}
_FIELDS |= dict.fromkeys(("llama", "mistral", "eurobert"), _FITTING | {"head_dim": 32})
_QUICK = ("bert", "mpnet", "gte", "modernbert", "qwen3", "gemma3_text")


@pytest.fixture(autouse=True)
def stacks(as_if_on_hopper, monkeypatch):
    """The tokens of each batch that has been replayed."""
    if not fusion.is_on_hopper():
        pytest.skip("needs an H100 or H200")
    if not ON_GPU:
        pretend_hopper.pretend(monkeypatch)
    replayed, launch = [], Replays.launch

    def noting(replays, buffer):
        replayed.append((hidden := launch(replays, buffer)).shape[1])
        return hidden

    monkeypatch.setattr(Replays, "launch", noting)
    return replayed


def load(family, dtype=jnp.float16, head="", **options):
    fields = _FIELDS.get(family, _FITTING) | options.pop("fields", {})
    theirs, folder = families.saved(family, head, **fields)
    return families.auto(head).from_pretrained(folder, dtype=dtype, **options), theirs


def texts_of(*lengths):
    return [np.random.default_rng(length).integers(2, 30, length) for length in lengths]


def assert_matches(results, texts, expected_for):
    for result, ids in zip(results, texts, strict=True):
        expected = expected_for(ids[None])[0]
        assert np.linalg.norm(result - expected) < 0.01 * np.linalg.norm(expected)


def by_transformers(model):
    return lambda ids: families.in_torch(model, ids)[0].detach().numpy()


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
def test_every_length_alone_and_packed(family, stacks, capsys):
    ours, theirs = load(family, fields={"embedding_size": 64} if family == "electra" else {})
    sizes = (32, 128, 256, MOST_TOKENS) if ON_GPU else (MOST_TOKENS,)
    predictor = Predictor(ours, [(1, size) for size in sizes])
    alone = range(1, MOST_TOKENS + 1) if ON_GPU else (1, 33, MOST_TOKENS)
    calls = [*([length] for length in alone), [17, 1, 130, 2, 64, 15], [3, 9, 1], [40, 41]]
    for lengths in calls:
        texts = texts_of(*lengths)
        assert_matches(predictor(texts), texts, by_transformers(theirs))
    assert len(stacks) == len(calls)
    assert {*stacks} == {*sizes}
    assert described(ours, capsys).startswith("fused")


@pytest.mark.parametrize("family", _QUICK if ON_GPU else _QUICK[:1])
def test_bfloat16_is_as_exact_as_on_the_usual_path(family, stacks):
    ours, theirs = load(family, jnp.bfloat16)
    (ids,) = texts_of(100)
    expected = by_transformers(theirs)(ids[None])[0]
    replayed, usual = (Predictor(ours, [(rows, 128)])([ids])[0] for rows in (1, 8))
    assert np.linalg.norm(replayed - expected) < 1.1 * np.linalg.norm(usual - expected)
    assert stacks == [128]


@pytest.mark.parametrize(
    ("head", "fields"),
    [
        ("ForSequenceClassification", {}),
        ("ForTokenClassification", {}),
        # Its head shares the table of words, and its result is too large for a mailbox.
        ("ForMaskedLM", {"vocab_size": 3000}),
    ],
)
def test_heads_follow(head, fields, stacks):
    ours, theirs = load("bert", head=head, fields=fields)
    predictor, texts = Predictor(ours, [(1, 64)]), texts_of(7, 20, 3)
    for chosen in texts, texts[1:]:
        assert_matches(predictor(chosen), chosen, by_transformers(theirs))
    assert len(stacks) == 2


def test_few_positions_under_jaxs_checks(stacks):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    _, theirs = load("llama", fields={"max_position_embeddings": 64})
    # Within its positions, this rope is the plain one.
    ours, _ = load("llama", fields={"max_position_embeddings": 64}, rope_parameters=rope)
    with jax.checking_leaks(), jax.debug_nans():
        results = Predictor(ours, [(2, 64)])(texts := texts_of(64))
    assert_matches(results, texts, by_transformers(theirs))
    assert stacks


@pytest.mark.sanitize
@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
def test_results_that_end_inside_a_part_of_the_mailbox(implementation, stacks):
    ours, theirs = load("bert", head="ForTokenClassification")
    texts = texts_of(5, 2)
    assert_matches(Predictor(ours, [(1, 7)])(texts), texts, by_transformers(theirs))
    assert stacks


def test_token_types(stacks):
    ours, theirs = load("bert")
    (ids,), types = texts_of(9), np.arange(9) // 5
    expected = families.in_torch(theirs, ids[None], types=types[None])[0].detach().numpy()
    assert_matches(Predictor(ours, [(1, 16)])([ids], [types]), [ids], lambda _: expected)
    assert stacks


@pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")
def test_many_threads_beside_a_bulk_job(stacks):
    ours, theirs = load("bert")
    single, bulk = Predictor(ours, [(1, 32), (1, 128)]), Predictor(ours, [(4, 256)])
    texts, documents = texts_of(*range(1, 33)), texts_of(*range(200, 210))
    rounds = 50
    with ThreadPoolExecutor(9) as pool:
        job = pool.submit(bulk, documents * rounds)
        answers = [*pool.map(lambda ids: single([ids])[0], texts * rounds)]
    expected = {len(ids): by_transformers(theirs)(ids[None]) for ids in texts + documents}
    every = (texts * rounds) + (documents * rounds)
    assert_matches(answers + job.result(), every, lambda ids: expected[ids.shape[1]])
    assert stacks


@pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")
def test_an_interrupted_call_leaves_nothing_behind(stacks, monkeypatch):
    def interrupt(launch, target):
        raise KeyboardInterrupt

    ours, theirs = load("bert")
    predictor, (dropped, kept) = Predictor(ours, [(1, 32)]), np.split(texts_of(40)[0], 2)
    busy = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, x: x @ x, x))
    square = jnp.zeros((4096, 4096))
    for _ in range(5):
        busy(square)  # So that the dropped call's program has yet to run when the next begins.
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(PinnedLaunch, "copy_to", interrupt)
            predictor([dropped])
        assert_matches(predictor([kept]), [kept], by_transformers(theirs))


def test_a_query_is_not_attended_to_where_it_was_expanded(stacks):
    folder, query = retrieval_checkpoints.stanford(), "Who is red?"
    expected = text_oracles.sentence_model(folder, "MultiVectorEncoder").encode_query(query)
    found = MultiVectorEmbedder(folder, dtype="float16").encode_query(query)
    np.testing.assert_allclose(found, np.asarray(expected), atol=0.01)
    assert stacks


def test_an_embedder(stacks):
    folder, texts = text_checkpoints.checkpoint(), text_checkpoints.AWKWARD[:3]
    embedder, expected = Embedder(folder, dtype="float16"), text_oracles.embeddings(folder, texts)
    np.testing.assert_allclose(embedder.encode(texts[0]), expected[0], atol=0.01)
    np.testing.assert_allclose(embedder.encode(texts), expected, atol=0.01)
    assert stacks


def test_more_tokens_take_the_usual_path(stacks):
    ours, _ = load("bert")
    Predictor(ours, [(MOST_TOKENS + 1, 1)])([[3]])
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


def _replace_words(model):
    model.embeddings.word_embeddings = nnx.Sequential(model.embeddings.word_embeddings, jnp.tanh)


def _project_words(model):
    model.embeddings.embed_proj = nnx.data(nnx.Linear(64, 64, rngs=nnx.Rngs(0)))


def _skip_layer(model):
    model.encoder.layer[1].forward = lambda state, *_: (state, None)


def _negate(model):
    class Negating(type(model)):
        def _encode(self, batch, request):
            return EncoderOutput(-super()._encode(batch, request).last_hidden_state)

    model.__class__ = Negating


def _replace_activation(model):
    model.encoder.layer[1].intermediate.activation = "relu"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_replace_norm, "_Doubling stands in place of LayerNorm"),
        (_replace_projection, "its projections were replaced"),
        (_replace_words, "Sequential stands in place of Embed"),
        (_project_words, "its embeddings are projected"),
        (_skip_layer, "a forward method was replaced"),
        (_negate, "Negating has an _encode of its own"),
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
        ("electra", {}, "embeddings are projected"),
        ("bert", {"dtype": jnp.float32}, "float32"),
        ("bert", {"implementation": "xla"}, '"xla"'),
        ("bert", {"hidden_act": "mish"}, "activation mish"),
        ("bert", {"num_attention_heads": 4}, "heads of .* 16"),
    ],
)
def test_describe_says_what_does_not_fit(family, options, cause, stacks, capsys):
    assert re.match(f"separate steps, .*{cause}", described(load(family, **options)[0], capsys))
    assert not stacks


def test_describe_needs_no_weights_on_a_device(capsys):
    assert described(jax.device_get(load("bert")[0]), capsys).startswith("fused")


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
