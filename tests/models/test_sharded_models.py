"""Models whose parameters are split over devices."""

import functools

import jax
import pytest
from flax import nnx
from jax.sharding import AxisType
from tiny_deberta import EXTRAS, IDS, MASK, TYPES, assert_trees_close, our_class, ours, parameters

CASES = {"ForSequenceClassification": {}, "ForMaskedLM": EXTRAS}


@nnx.jit
def train_step(model, *batch):
    def loss(model):
        logits = model(*batch, deterministic=False, rngs=nnx.Rngs(0)).logits
        return -jax.nn.log_softmax(logits)[..., 0].mean()

    old, gradients = nnx.state(model, nnx.Param), nnx.grad(loss)(model)
    return jax.tree.map(lambda value, gradient: value - gradient, old, gradients)


@functools.cache
def on_one_device(head):
    return train_step(ours(head, CASES[head]), IDS, MASK, TYPES)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("head", CASES)
def test_a_step_with_parameters_split_along_their_width(head, axis_type, tmp_path):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=devices)

    def by_width(path, shape):
        # Over the batch's axis too, where the width allows.
        axes = ("data", "model") if shape[-1] % 4 == 0 else "model"
        return jax.NamedSharding(mesh, jax.P(*[None] * (len(shape) - 1), axes))

    ours(head, CASES[head]).save_pretrained(tmp_path)
    with jax.set_mesh(mesh):
        model = our_class(head).from_pretrained(tmp_path, sharding=by_width, remat=True)
        batch = jax.device_put((IDS, MASK, TYPES), jax.P("data"))
        updated = train_step(model, *batch)
        frozen = model.for_inference()
        logits = jax.jit(lambda *models: [model(*batch).logits for model in models])(frozen, model)
        model.resize_token_embeddings(24, rngs=nnx.Rngs(0))
    assert_trees_close(updated, on_one_device(head), 2e-5)
    assert_trees_close(*logits, 2e-5)
    for path, parameter in parameters(model).items():
        assert parameter[...].sharding == by_width(path, parameter.shape)
