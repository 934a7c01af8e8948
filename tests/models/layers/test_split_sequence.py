"""Models whose rows are split over one mesh axis, and whose batch is split over another."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from tiny_deberta import EXTRAS, assert_trees_close, ours, quick_jit, run

IDS = np.random.default_rng(0).integers(1, 20, size=(2, 16))
# Texts that start on either device, cross between the two, and follow padding.
PACKED = np.array([[1] * 5 + [2] * 6 + [3] * 4 + [0], [0] * 9 + [1] * 7])
# With no projection, embeddings take the kernel.
IN_KERNEL = EXTRAS | {"embedding_size": 32}


def on_mesh(axis_type=AxisType.Auto):
    axes, devices = ("data", "sequence"), jax.devices("cpu")
    return jax.set_mesh(jax.make_mesh((2, 2), axes, (axis_type,) * 2, devices=devices))


def split(model):
    model.split_sequence("sequence")
    return model


@quick_jit
def logits_and_gradients(model, *batch):
    def loss(model):
        logits = model(*batch, max_texts=3, deterministic=False, rngs=nnx.Rngs(0)).logits
        return -jax.nn.log_softmax(logits)[..., 0].mean(), logits

    return nnx.grad(loss, has_aux=True)(model)


def test_training_on_packed_texts_with_dropout():
    expected = logits_and_gradients(ours("ForSequenceClassification", IN_KERNEL), IDS, PACKED)
    with on_mesh(AxisType.Explicit):
        model = split(ours("ForSequenceClassification", IN_KERNEL, remat=True))
        batch = jax.device_put((IDS, PACKED), jax.P("data", "sequence"))
        assert_trees_close(logits_and_gradients(model, *batch), expected, 2e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_hidden_states_come_out_split(axis_type):
    expected = run(ours(fields=EXTRAS), IDS, PACKED)
    with on_mesh(axis_type):
        found = run(split(ours(fields=EXTRAS)), IDS, PACKED)
    assert_trees_close(found, expected, 2e-5)
    assert found.last_hidden_state.sharding.spec[1] == "sequence"


def test_what_cannot_be_split_is_refused():
    model = split(ours())
    with pytest.raises(ValueError, match=r"needs a mesh with that axis.*jax.set_mesh"):
        model(IDS)
    with pytest.raises(TypeError, match="must name one mesh axis"):
        model.split_sequence(("data", "sequence"))
    with on_mesh():
        with pytest.raises(ValueError, match="multiple of the axis's 2 devices, but got 15"):
            model(IDS[:, :15])
        with pytest.raises(ValueError, match="cannot give output_attentions"):
            model(IDS, output_attentions=True)
        tokens = jax.P("data", "sequence")
        with pytest.raises(ValueError, match="inside a shard_map"):
            jax.jit(jax.shard_map(model.__call__, in_specs=tokens, out_specs=tokens))(IDS)
