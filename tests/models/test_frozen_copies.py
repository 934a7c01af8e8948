"""What a text class holds: a model loaded for its task, and frozen without a copy."""

import copy
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from families import IDS, MASK, auto, each_kind, load, saved
from flax import nnx

from jaxops._checkpoint.source import Source
from jaxops.models import add_lora

CLASSIFIER = "ForSequenceClassification"
HALF = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "implementation": "xla"}


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def test_only_for_inference_copies_buffers():
    model = load("bert")
    own = model.embeddings.word_embeddings.embedding[...].unsafe_buffer_pointer()
    for frozen, shares in (model._frozen(), True), (model.for_inference(), False):
        assert (own in {x.unsafe_buffer_pointer() for x in jax.tree.leaves(frozen)}) == shares
    assert jax.tree.structure(model) == jax.tree.structure(load("bert"))


@each_kind
def test_a_frozen_copy_saves_its_weights_in_their_dtype(family, tmp_path):
    folder = saved(family, CLASSIFIER)[1]
    auto(CLASSIFIER)._trained(Source(folder), {}, **HALF)._frozen().save_pretrained(tmp_path)
    expected = {name: x.astype(jnp.bfloat16) for name, x in tensors_in(folder).items()}
    np.testing.assert_equal(tensors_in(tmp_path), expected)


@pytest.mark.parametrize("family", ["bert", "deberta"])
def test_a_tasks_adapter_is_merged_before_anything_is_rounded(family, tmp_path):
    model, random = load(family, CLASSIFIER), np.random.default_rng(0)
    add_lora(model, 2, 6, rngs=nnx.Rngs(0))
    trained = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda x: random.normal(0, 0.1, x.shape).astype("f"), trained))
    model.save_adapter(tmp_path / "adapter")
    auto(CLASSIFIER)._trained(Source(tmp_path / "adapter"), {}, **HALF).save_pretrained(tmp_path)
    factors = safetensors.numpy.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    name = next(name for name in factors if "lora_A" in name)
    weight = name.removeprefix("base_model.model.").replace(".lora_A", "")
    update = 3 * (factors[name.replace("lora_A", "lora_B")] @ factors[name])
    expected = tensors_in(saved(family, CLASSIFIER)[1])[weight] + update
    np.testing.assert_array_equal(tensors_in(tmp_path)[weight], expected.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("family", "precision"),
    [("bert", "fp8"), ("deberta-v2", "fp8"), ("deberta-v2", None), ("modernbert", None)],
)
def test_a_frozen_copy_is_pickled_and_copied(family, precision, tmp_path):
    frozen = load(family, CLASSIFIER, **HALF)._frozen(precision)
    run = jax.jit(lambda model: model(IDS, MASK).logits)
    for other in pickle.loads(pickle.dumps(frozen)), copy.deepcopy(frozen):
        np.testing.assert_array_equal(run(other), run(frozen))
    if precision:
        with pytest.raises(ValueError, match="an FP8 copy has lost its weights"):
            frozen.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("head", "stray", "error"),
    [
        ("", "projection.weight", "does not use.*projection.weight"),
        ("ForTokenClassification", "crf.transitions", "does not use.*crf.transitions"),
    ],
)
def test_a_task_refuses_a_tensor_that_it_would_leave_out(head, stray, error, tmp_path):
    shutil.copytree(saved("bert", head)[1], tmp_path, dirs_exist_ok=True)
    tensors = tensors_in(tmp_path) | {stray: np.ones((4, 64), np.float32)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=error):
        auto(head)._trained(Source(tmp_path), {})
    with pytest.warns(UserWarning, match="does not use"):
        auto(head).from_pretrained(tmp_path)
