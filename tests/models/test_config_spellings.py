"""Fields that have two names, or that only one model type reads, against transformers."""

import json
import shutil

import numpy as np
import pytest
from families import FAMILIES, IDS, in_torch, load, saved
from flax import nnx
from tiny_deberta import assert_trees_close, run

from jaxops.models import AutoModel


def edited(family, folder, added, removed=()):
    folder = shutil.copytree(saved(family)[1], folder / "edited")
    stored = json.loads((folder / "config.json").read_text()) | added
    kept = {name: value for name, value in stored.items() if name not in removed}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


@pytest.mark.filterwarnings("ignore:.* is ignored, as in transformers")
@pytest.mark.parametrize(
    ("family", "added", "removed"),
    [
        ("modernbert", {"layer_norm_eps": 0.5, "hidden_act": "relu"}, ()),
        ("modernbert", {"layer_norm_eps": 0.5, "hidden_act": 3}, ("norm_eps", "hidden_activation")),
        ("distilbert", {"hidden_act": "relu", "intermediate_size": 7}, ("activation",)),
        ("distilbert", {"num_attention_heads": 4, "sinusoidal_pos_embds": True}, ()),
    ],
)
def test_a_file_is_read_as_transformers_reads_it(family, added, removed, tmp_path):
    folder = edited(family, tmp_path, added, removed)
    model = AutoModel.from_pretrained(folder, implementation="xla")
    model.save_pretrained(tmp_path / "again")
    for source in folder, tmp_path / "again":
        theirs = pytest.importorskip("transformers").AutoModel.from_pretrained(source)
        expected = in_torch(theirs, IDS).last_hidden_state.detach()
        assert_trees_close(run(model, IDS).last_hidden_state, expected, 1e-4)


def test_a_name_that_is_ignored_warns_if_its_value_differs(tmp_path):
    folder = edited("modernbert", tmp_path, {"layer_norm_eps": 1e-5, "hidden_act": "relu"})
    with pytest.warns(UserWarning, match="hidden_act = 'relu'.* by hidden_activation") as caught:
        AutoModel.from_pretrained(folder)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("family", "ours", "theirs", "stored", "value"),
    [
        ("modernbert", "layer_norm_eps", "norm_eps", 1e-5, 0.25),
        ("distilbert", "num_attention_heads", "n_heads", 2, 4),
    ],
)
def test_a_keyword_displaces_both_names(family, ours, theirs, stored, value, tmp_path):
    folder = edited(family, tmp_path, {ours: stored})
    for name in ours, theirs:
        config = AutoModel.from_pretrained(folder, **{name: value}).config
        assert getattr(config, ours) == config.to_dict()[theirs] == value
    with pytest.raises(ValueError, match=f"{ours} and {theirs} name one field"):
        AutoModel.from_pretrained(folder, **{ours: stored, theirs: value})


def test_a_theta_overrides_rope_scaling(tmp_path):
    folder = edited("modernbert", tmp_path, {"rope_scaling": {"rope_theta": 7.0}})
    config = AutoModel.from_pretrained(folder, local_rope_theta=3.0).config
    assert (config.global_rope_theta, config.local_rope_theta) == (7.0, 3.0)


def test_only_distilbert_drops_before_its_answers():
    assert load("bert", "ForQuestionAnswering", qa_dropout=0.5).dropout.rate == 0


def test_sinusoidal_positions_start_as_in_transformers():
    transformers = pytest.importorskip("transformers")
    fields = FAMILIES["distilbert"] | {"sinusoidal_pos_embds": True}
    theirs = transformers.AutoModel.from_config(transformers.DistilBertConfig(**fields))
    build = nnx.jit(lambda: AutoModel.from_config(theirs.config, rngs=nnx.Rngs(0)).embeddings)
    expected = theirs.embeddings.position_embeddings.weight.detach()
    np.testing.assert_allclose(build().position_embeddings.embedding[...], expected, atol=1e-7)


@pytest.mark.parametrize(
    "fields",
    [{"per_layer_config": {"1": {"norm_eps": 0.1}}}, {"head_dim": 32}, {"sliding_window": 4.5}],
)
def test_what_is_not_followed_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        AutoModel.from_config({"model_type": "modernbert"} | fields, rngs=nnx.Rngs(0))
