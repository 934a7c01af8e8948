"""A copy for inference, which keeps the kernels of q, k and v side by side and nowhere else."""

import pickle

import jax
import numpy as np
import pytest
from families import IDS, in_torch, load, saved
from flax import nnx
from tiny_deberta import assert_trees_close, run

from jaxops.models import AutoModel

joining = pytest.mark.parametrize("family", ["bert", "deberta", "deberta-v2"])


def expected(model, ids=IDS):
    return in_torch(model, ids).last_hidden_state.detach()


@joining
def test_each_weight_is_held_once(family):
    frozen = load(family).for_inference().for_inference()
    held = sum(leaf.size for leaf in jax.tree.leaves(frozen))
    positions = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(frozen, nnx.Cache)))
    assert held - positions == saved(family)[0].num_parameters()
    positions -= 3 * 64  # The three biases are small, and are kept both apart and joined.
    assert positions == {"bert": 0, "deberta": 2 * 48 * 64, "deberta-v2": 2 * 12 * 64}[family]


@joining
def test_it_is_pickled_resized_and_saved(family, tmp_path):
    frozen = pickle.loads(pickle.dumps(load(family).for_inference()))
    frozen.resize_token_embeddings(33, rngs=nnx.Rngs(0))
    frozen.save_pretrained(tmp_path)
    theirs = pytest.importorskip("transformers").AutoModel.from_pretrained(tmp_path)
    for found in expected(theirs), run(frozen, IDS).last_hidden_state:
        assert_trees_close(np.asarray(found), expected(saved(family)[0]), 1e-4)


@pytest.mark.parametrize(("family", "name"), [("bert", "key"), ("deberta-v2", "key_proj")])
def test_a_projection_that_is_replaced_afterwards_counts(family, name, tmp_path):
    frozen = load(family).for_inference()
    attention = frozen.encoder.layer[0].attention.self
    with pytest.raises(ValueError, match=r"for_inference\(\) keeps the kernels"):
        getattr(attention, name).kernel[...]
    setattr(attention, name, nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
    frozen.save_pretrained(tmp_path)
    theirs = pytest.importorskip("transformers").AutoModel.from_pretrained(tmp_path)
    assert not np.allclose(expected(theirs), expected(saved(family)[0]), atol=1e-2)
    assert_trees_close(run(frozen, IDS).last_hidden_state, expected(theirs), 1e-4)


def test_a_wide_deberta_keeps_its_projections_apart():
    config = {"model_type": "deberta-v2", "hidden_size": 1152, "num_attention_heads": 18}
    config |= {"num_hidden_layers": 1, "vocab_size": 8}
    frozen = nnx.eval_shape(lambda: AutoModel.from_config(config, rngs=nnx.Rngs(0)).for_inference())
    assert frozen.encoder.layer[0].attention.self.key_proj.kernel.shape == (1152, 1152)
