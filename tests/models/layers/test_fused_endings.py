"""When a sublayer's last projection joins the norm's kernel, and that models agree when it does."""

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


def load(family, **options):
    folder = saved(family, **WIDE)[1]
    return AutoModel.from_pretrained(folder, dtype="float16", **options)


def endings_in(model, tokens):
    ids = jax.ShapeDtypeStruct((tokens // 16, 16), "int32")
    traced = jax.jit(type(model).__call__).trace(model, ids)
    return "dense_skip_layer_norm_forward" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="counts on 132 multiprocessors")
@pytest.mark.parametrize(
    ("family", "precision"), [("bert", None), ("bert", "fp8"), ("modernbert", None)]
)
def test_it_takes_enough_tokens_to_fill_the_gpu(family, precision):
    model = load(family).for_inference(precision=precision)
    fused = [tokens for tokens in (512, 4096, 8192, 8704, 16384) if endings_in(model, tokens)]
    assert fused == [8192, 16384]


def test_a_replaced_projection_is_called():
    model = load("bert")
    add_lora(model, targets=["dense"], rngs=nnx.Rngs(0))
    assert not endings_in(model, 8192)


def test_remat_does_not_repeat_the_projection_that_ends_a_modernbert_layer():
    def matmuls(remat):
        model = load("modernbert", remat=remat)
        step = jax.jit(nnx.grad(lambda model: model(IDS).last_hidden_state.sum()))
        return step.trace(model).lower(lowering_platforms=("cuda",)).as_text().count("dot_general ")

    assert matmuls(True) - matmuls(False) == 3 * WIDE["num_hidden_layers"]


@each_kind
def test_many_tokens_give_what_transformers_gives(family, implementation):
    expected = in_torch(saved(family, **WIDE)[0], IDS[:, :4], output_hidden_states=True)
    ids = np.tile(IDS[:, :4], (680, 1))
    ours = run(load(family, implementation=implementation), ids, output_hidden_states=True)
    for state, theirs in zip(ours.hidden_states, expected.hidden_states, strict=True):
        wanted = np.tile(theirs.detach().numpy(), (680, 1, 1))
        errors = np.linalg.norm(np.float32(state) - wanted, axis=-1)
        assert (errors < 0.03 * np.linalg.norm(wanted, axis=-1)).all()
