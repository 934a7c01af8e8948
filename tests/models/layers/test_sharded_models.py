"""Models whose parameters are split over devices."""

import functools

import jax
import pytest
from flax import nnx
from jax.sharding import AxisType
from tiny_deberta import (
    EXTRAS,
    IDS,
    MASK,
    TYPES,
    assert_trees_close,
    our_class,
    ours,
    parameters,
    quick_jit,
    run,
)

CASES = {
    "ForSequenceClassification": {"hidden_dropout_prob": 0, "cls_dropout": 0.1},
    "ForMaskedLM": EXTRAS
    | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "pos_att_type": None},
}


@quick_jit
def train_step(model, *batch):
    def loss(model):
        logits = model(*batch, deterministic=False, rngs=nnx.Rngs(0)).logits
        return -jax.nn.log_softmax(logits)[..., 0].mean()

    old, gradients = nnx.state(model, nnx.Param), nnx.grad(loss)(model)
    return jax.tree.map(lambda value, gradient: value - gradient, old, gradients)


@functools.cache
def on_one_device(head):
    model = ours(head, CASES[head])
    return train_step(model, IDS, MASK, TYPES), run(model, IDS, MASK, TYPES)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("head", CASES)
def test_a_step_with_parameters_split_along_their_width(head, axis_type, tmp_path):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=devices)

    def by_width(path, shape):
        # An Explicit mesh is fussiest when the batch's axis splits the parameters too.
        axes = (
            ("data", "model") if shape[-1] % 4 == 0 and axis_type == AxisType.Explicit else "model"
        )
        return jax.NamedSharding(mesh, jax.P(*[None] * (len(shape) - 1), axes))

    ours(head, CASES[head]).save_pretrained(tmp_path)
    with jax.set_mesh(mesh):
        model = our_class(head).from_pretrained(tmp_path, sharding=by_width, remat=True)
        batch = jax.device_put((IDS, MASK, TYPES), jax.P("data"))
        updated = train_step(model, *batch)
        frozen = run(model.for_inference(), *batch)
        model.resize_token_embeddings(24, rngs=nnx.Rngs(0))
    expected_parameters, expected_output = on_one_device(head)
    assert_trees_close(updated, expected_parameters, 2e-5)
    assert_trees_close(frozen, expected_output, 2e-5)
    for path, parameter in parameters(model).items():
        assert parameter[...].sharding == by_width(path, parameter.shape)
