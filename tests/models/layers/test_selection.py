"""Where one token of each text is read, the last layer goes past attention for that one alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import needs_kernels
from families import IDS, every_family, in_torch, load, saved
from flax import nnx
from test_batch import CLASSIFIER, end_to_end
from tiny_deberta import assert_trees_close, quick_jit

from jaxops._layers import pooling
from jaxops._layers.projections import is_stock
from jaxops.models import AutoModelForSequenceClassification, Predictor

TEXTS = [IDS[0], IDS[1, :1], IDS[2, :11]]
PLACES = 5
BATCH = end_to_end(
    np.concatenate([*TEXTS, [0] * 4])[None], np.repeat([1, 2, 3, 0], [24, 1, 11, 4])[None], PLACES
)


def their_logits(theirs, texts):
    return np.stack([in_torch(theirs, x[None]).logits.detach()[0] for x in texts])


@every_family
def test_a_classifier_gives_what_transformers_gives(family):
    logits = quick_jit(lambda model: model._apply(BATCH))(load(family, CLASSIFIER))
    assert_trees_close(logits[0, :3], their_logits(saved(family, CLASSIFIER)[0], TEXTS), 1e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize(("pick", "token"), [(pooling.first, 0), (pooling.last, -1)])
def test_the_last_feed_forward_has_a_row_for_each_text(family, pick, token):
    run, model = jax.jit(lambda m: pick(m._apply(BATCH, pick=pick), BATCH)), load(family)
    alone = [in_torch(saved(family)[0], x[None]).last_hidden_state.detach() for x in TEXTS]
    assert_trees_close(run(model)[0, :3], np.stack([x[0, token] for x in alone]), 1e-4)
    assert f"1x{PLACES}x{model.config.intermediate_size}x" in run.lower(model).as_text()


@needs_kernels
@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_in_a_batch_that_is_large_enough_for_the_fusions(family):
    theirs, folder = saved(family, CLASSIFIER, num_hidden_layers=2)
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype="float16")
    logits = Predictor(model, [(64, 24)])(TEXTS * 40)
    assert_trees_close(np.stack(logits), np.tile(their_logits(theirs, TEXTS), (40, 1)), 2e-2)


class _Mixing(nnx.Module):
    def __init__(self, projection):
        self.projection = projection

    def __call__(self, x):
        return self.projection(x + jnp.roll(x, -1, axis=1))


class _Wrapping(nnx.Module):
    def __init__(self, block):
        self.block = block

    def forward(self, *arguments):
        return self.block.forward(*arguments)


def test_a_users_module_gets_every_token():
    bert, modern = load("bert"), load("modernbert")
    inner, mlp = bert.encoder.layer[-1].intermediate, modern.layers[-1].mlp
    inner.dense, mlp.Wi = _Mixing(inner.dense), _Mixing(mlp.Wi)
    for model in bert, modern:
        picked = quick_jit(lambda m: m._apply(BATCH, pick=pooling.first))(model)
        assert_trees_close(picked[0, 0], model(IDS[:1]).last_hidden_state[0, 0], 1e-4)


def test_a_block_may_be_wrapped():
    theirs, folder = saved("bert", CLASSIFIER, num_hidden_layers=2)
    model = AutoModelForSequenceClassification.from_pretrained(folder, implementation="xla")
    layers = model.bert.encoder.layer
    layers[1] = _Wrapping(layers[1])
    logits = quick_jit(lambda model: model._apply(BATCH))(model)
    assert_trees_close(logits[0, :3], their_logits(theirs, TEXTS), 1e-4)


@every_family
def test_every_family_is_of_stock_parts(family):
    for model in load(family), load(family).for_inference():
        blocks = [x for _, x in nnx.iter_modules(model) if hasattr(x, "forward")]
        assert blocks
        assert all(map(is_stock, blocks))
    blocks[0].forward = lambda *_: None
    assert not is_stock(blocks[0])
