"""Which kernels a pre-norm block becomes, and that it then gives what transformers gives."""

import collections
import copy
import functools
import re

import jax
import numpy as np
import pytest
from checks import needs_kernels
from families import IDS, MASK, in_torch, saved
from flax import nnx
from jax.sharding import AxisType
from tiny_deberta import run

from jaxops.models import AutoModel, add_lora
from jaxops.ops._gemm import fusion

pytestmark = [needs_kernels, pytest.mark.usefixtures("as_if_on_hopper")]
SIZES = {"num_hidden_layers": 2, "intermediate_size": 48}
FAMILIES = {
    "qwen3": SIZES | {"head_dim": 128},
    "qwen2": SIZES | {"head_dim": 64},
    "llama": SIZES | {"head_dim": 64},
    "gemma3_text": SIZES | {"head_dim": 256, "hidden_size": 768, "query_pre_attn_scalar": 60000},
    "nomic_bert": SIZES,
    "gte": SIZES,
}
TOKENS = 8192


def load(family, dtype="bfloat16", **options):
    return AutoModel.from_pretrained(saved(family, **FAMILIES[family])[1], dtype=dtype, **options)


def kernels_in(model, tokens=TOKENS, sharding=None):
    """How often each of our GEMMs and RMSNorms is called."""
    ids = jax.ShapeDtypeStruct((tokens // 16, 16), "int32", sharding=sharding)
    traced = jax.jit(type(model).__call__).trace(model, ids)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    bodies = {re.match(r"\w+", body)[0]: body for body in re.split(r"func.func \w+ @", text)[1:]}

    @functools.cache
    def calls(function):
        own = re.findall(r"custom_call @jaxops_(\w*(?:dense|norm)\w*)_forward", bodies[function])
        inner = re.findall(r"\bcall @(\w+)", bodies[function])
        return sum(map(calls, inner), collections.Counter(own))

    return dict(calls("main"))


BOTH = {"dense_heads": 2, "dense_gated": 2}


@pytest.mark.parametrize(
    ("family", "dtype", "tokens", "expected"),
    [
        ("qwen3", "bfloat16", TOKENS, BOTH | {"dense_deferred_norm": 3, "rms_norm": 2}),
        ("qwen2", "bfloat16", TOKENS, BOTH | {"dense_deferred_norm": 3, "rms_norm": 2}),
        ("qwen3", "float16", TOKENS, BOTH | {"rms_norm": 5}),
        ("qwen3", "bfloat16", 512, BOTH | {"rms_norm": 5}),
        ("qwen3", "bfloat16", 32, {"rms_norm": 5}),
        # Its feed-forward and its output projection have biases.
        ("llama", "bfloat16", TOKENS, {"dense_heads": 2, "rms_norm": 5}),
        ("gemma3_text", "bfloat16", TOKENS, BOTH | {"dense_sandwich_norm": 4, "rms_norm": 1}),
        ("gemma3_text", "bfloat16", 512, BOTH | {"rms_norm": 9}),
    ],
)
def test_the_kernels_of_a_copy_for_inference(family, dtype, tokens, expected):
    assert kernels_in(load(family, dtype).for_inference(), tokens) == expected


@pytest.mark.parametrize("family", ["nomic_bert", "gte"])
def test_a_post_norm_block_fuses_its_gate_too(family):
    assert kernels_in(load(family))["dense_gated"] == 2


def test_a_wide_model_keeps_its_norms():
    folder = saved("qwen3", **FAMILIES["qwen3"], hidden_size=1032)[1]
    frozen = AutoModel.from_pretrained(folder, dtype="bfloat16").for_inference()
    assert kernels_in(frozen) == BOTH | {"rms_norm": 5}


def on_a_mesh(axis_type):
    return jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2]))


def by_width(path, shape):
    return jax.NamedSharding(jax.sharding.get_mesh(), jax.P(*[None] * (len(shape) - 1), "x"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("family", ["qwen3", "qwen2", "gemma3_text"])
def test_weights_and_rows_that_are_split_over_devices(family, axis_type):
    with on_a_mesh(axis_type):
        frozen = load(family, sharding=by_width).for_inference()
        assert kernels_in(frozen, 2 * TOKENS, jax.P("x")).items() > BOTH.items()
        found = run(frozen, jax.device_put(IDS[:2], jax.P("x"))).last_hidden_state
    expected = in_torch(saved(family, **FAMILIES[family])[0], IDS[:2]).last_hidden_state.detach()
    assert np.linalg.norm(np.float32(found) - expected.numpy()) < 0.05 * expected.norm()


def test_on_a_mesh_large_weights_are_left_to_xla(monkeypatch):
    monkeypatch.setattr(fusion, "MOST_WEIGHTS_ON_A_MESH", 1000)
    assert kernels_in(load("qwen3")).items() > BOTH.items()
    with on_a_mesh(AxisType.Auto):
        assert kernels_in(load("qwen3", sharding=by_width).for_inference()) == {"rms_norm": 5}


def test_a_replaced_projection_is_called_and_gets_a_whole_norm():
    model = load("qwen3")
    add_lora(model, targets=["k_proj", "up_proj"], rngs=nnx.Rngs(0))
    assert kernels_in(model) == {"rms_norm": 5}
    frozen = model.for_inference()
    frozen.layers[1].attn.k_proj = model.layers[1].attn.k_proj
    expected = {"dense_heads": 1, "dense_gated": 2, "dense_deferred_norm": 2, "rms_norm": 3}
    assert kernels_in(frozen) == expected


def errors(ours, theirs):
    """Of each real token in each state, relative to its length."""
    for state, wanted in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        wanted = wanted.detach().float().numpy()
        error = np.float32(state).reshape(-1, *wanted.shape) - wanted
        yield np.linalg.norm(error[:, MASK != 0], axis=-1) / np.linalg.norm(
            wanted[MASK != 0], axis=-1
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_many_tokens_are_as_exact_as_in_transformers(family, implementation):
    theirs = saved(family, **FAMILIES[family])[0]
    exact = in_torch(theirs, IDS, MASK, output_hidden_states=True)
    states = in_torch(copy.deepcopy(theirs).bfloat16(), IDS, MASK, output_hidden_states=True)
    rounded = type(exact)(hidden_states=[x.detach().float().numpy() for x in states.hidden_states])
    copies = (TOKENS // IDS.size if implementation == "cuda" else 1), 1
    frozen = load(family, implementation=implementation).for_inference()
    ours = run(frozen, np.tile(IDS, copies), np.tile(MASK, copies), output_hidden_states=True)
    *_, own = errors(ours, exact)
    *_, allowed = errors(rounded, exact)
    assert own.mean() < 1.5 * allowed.mean()
    assert all(each.max() < 0.15 for each in errors(ours, exact))


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "gemma3_text"])
def test_gradients_go_through_the_steps(family):
    model = load(family)
    vectors = np.random.default_rng(0).standard_normal((2, 9, model.config.hidden_size), "f")

    def gradient(model):
        def loss(x):
            return (model(inputs_embeds=x).last_hidden_state * vectors).sum()

        return jax.jit(jax.grad(loss))(vectors)

    theirs = saved(family, **FAMILIES[family])[0]
    x = pytest.importorskip("torch").tensor(vectors, requires_grad=True)
    (theirs(inputs_embeds=x).last_hidden_state * x.detach()).sum().backward()
    for found in gradient(model), gradient(model.for_inference()):
        assert np.linalg.norm(found - x.grad.numpy()) < 0.1 * np.linalg.norm(x.grad.numpy())
