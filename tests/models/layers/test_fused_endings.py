"""When a sublayer's last projection joins the norm's kernel, and that models agree when it does."""

import operator

import jax
import numpy as np
import pytest
from checks import needs_kernels
from families import IDS, each_kind, in_torch, saved
from flax import nnx
from tiny_deberta import run

from jaxops.models import AutoModel, add_lora

pytestmark = [needs_kernels, pytest.mark.usefixtures("as_if_on_hopper")]
WIDE = {
    "hidden_size": 384,
    "num_attention_heads": 6,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
}
# With a multiple of 64 inside, all that follows attention can be one kernel.
WIDER = WIDE | {"intermediate_size": 64}


def load(family, sizes=WIDE, **options):
    folder = saved(family, **sizes)[1]
    return AutoModel.from_pretrained(folder, dtype="float16", **options)


def lowered(model, tokens):
    ids = jax.ShapeDtypeStruct((tokens // 16, 16), "int32")
    traced = jax.jit(type(model).__call__).trace(model, ids)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def endings_in(model, tokens):
    return "dense_skip_layer_norm_forward" in lowered(model, tokens)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="counts on 132 multiprocessors")
@pytest.mark.parametrize(
    ("family", "precision"), [("bert", None), ("bert", "fp8"), ("modernbert", None)]
)
def test_it_takes_enough_tokens_to_fill_the_gpu(family, precision):
    model = load(family).for_inference(precision=precision)
    fused = [tokens for tokens in (512, 4096, 8192, 8704, 16384) if endings_in(model, tokens)]
    assert fused == [8192, 16384]


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="counts on 132 multiprocessors")
def test_the_kernel_after_attention_takes_twice_as_many():
    model = load("bert", WIDER).for_inference()
    texts = {tokens: lowered(model, tokens) for tokens in (8192, 14336, 16384, 22528, 32768)}
    fused = [tokens for tokens, text in texts.items() if "dense_after_attention_forward" in text]
    assert fused == [14336, 16384, 32768]


def test_a_replaced_projection_is_called():
    model = load("bert")
    add_lora(model, targets=["dense"], rngs=nnx.Rngs(0))
    assert not endings_in(model, 8192)


@pytest.mark.parametrize("part", ["attention.output", "intermediate", "output"])
def test_a_replaced_projection_keeps_its_layer_apart(part):
    model = load("bert", WIDER)
    assert "dense_after_attention_forward" in lowered(model, 16384)
    for layer in model.encoder.layer:
        owner = operator.attrgetter(part)(layer)
        owner.dense = nnx.Sequential(owner.dense)
    assert "dense_after_attention_forward" not in lowered(model, 16384)


def test_a_layer_of_a_frozen_copy_projects_for_the_next():
    model = load("bert", WIDER).for_inference()
    # The first layer's q, k and v, and the pooler.
    assert lowered(model, 16384).count("dot_general ") == 2


def test_remat_does_not_repeat_the_projection_that_ends_a_modernbert_layer():
    def matmuls(remat):
        model = load("modernbert", remat=remat)
        step = jax.jit(nnx.grad(lambda model: model(IDS).last_hidden_state.sum()))
        return step.trace(model).lower(lowering_platforms=("cuda",)).as_text().count("dot_general ")

    assert matmuls(True) - matmuls(False) == 3 * WIDE["num_hidden_layers"]


def check_many_tokens(model, family, sizes, copies):
    expected = in_torch(saved(family, **sizes)[0], IDS[:, :4], output_hidden_states=True)
    ours = run(model, np.tile(IDS[:, :4], (copies, 1)), output_hidden_states=True)
    for state, theirs in zip(ours.hidden_states, expected.hidden_states, strict=True):
        wanted = np.tile(theirs.detach().numpy(), (copies, 1, 1))
        errors = np.linalg.norm(np.float32(state) - wanted, axis=-1)
        assert (errors < 0.03 * np.linalg.norm(wanted, axis=-1)).all()


@each_kind
def test_many_tokens_give_what_transformers_gives(family, implementation):
    check_many_tokens(load(family, implementation=implementation), family, WIDE, 680)


@pytest.mark.parametrize(
    ("family", "is_frozen"), [("bert", False), ("bert", True), ("deberta-v2", True)]
)
def test_one_kernel_after_attention_gives_the_same(family, is_frozen, implementation):
    model = load(family, WIDER, implementation=implementation)
    model = model.for_inference() if is_frozen else model
    check_many_tokens(model, family, WIDER, 1200)
