"""What DebertaConfig accepts, refuses and gives back."""

import dataclasses
import functools
import json
import runpy
import sys

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxops.models
from jaxops.models import DebertaConfig

pytestmark = pytest.mark.filterwarnings("ignore:DebertaConfig has no field")


def test_equal_spellings_give_equal_configs():
    one = DebertaConfig(pos_att_type="P2C | c2p", id2label={0: "b", 1: "a"}, share_att_key=1)
    other = DebertaConfig(
        pos_att_type=["c2p", "p2c"], id2label={"1": "a", "0": "b"}, share_att_key=True
    )
    assert one == other
    assert hash(one) == hash(other)
    assert one != dataclasses.replace(one, id2label={0: "c"})


def test_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        DebertaConfig().hidden_size = 48


def test_labels_and_unknown_fields_are_kept():
    kept = {
        "id2label": {"0": "no", "1": "yes"},
        "label2id": {"no": 0, "yes": 1},
        "notes": {"seeds": [1, 2], "author": None},
        "talking_head": False,
    }
    config = dataclasses.replace(DebertaConfig(**kept), hidden_size=48)
    written = json.loads(json.dumps(config.to_dict()))
    assert written.items() >= (kept | {"hidden_size": 48}).items()
    assert DebertaConfig(**written) == config
    assert config.id2label == {0: "no", 1: "yes"}


def test_labels_stay_in_agreement():
    config = DebertaConfig(id2label={0: "no", 1: "yes"}, pad_token_id=None)
    assert DebertaConfig(**config.to_dict()) == config == dataclasses.replace(config, num_labels=2)
    renamed = dataclasses.replace(config, id2label={0: "a"})
    assert (renamed.num_labels, renamed.to_dict()["label2id"]) == (1, {"a": 0})
    recounted = dataclasses.replace(config, num_labels=np.int64(3))
    assert recounted.to_dict()["label2id"] == {"LABEL_0": 0, "LABEL_1": 1, "LABEL_2": 2}


@pytest.mark.parametrize("model_type", ["deberta", "deberta-v2"])
def test_defaults_are_those_of_transformers(model_type):
    theirs = pytest.importorskip("transformers").AutoConfig.for_model(model_type).to_dict()
    defaults = DebertaConfig(model_type=model_type).to_dict()
    assert DebertaConfig(**theirs) == DebertaConfig(**theirs | defaults)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "bert"}, "model_type must be one of deberta, deberta-v2, but got 'bert'"),
        ({"talking_head": True}, "talking_head is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is not supported"),
        ({"pos_att_type": "c2p|c2c"}, "pos_att_type must be any of c2p, p2c.*c2c"),
        ({"pos_att_type": ["c2p", "c2p"]}, "pos_att_type .* at most once"),
        ({"pos_att_type": 3}, "pos_att_type must be"),
        ({"hidden_act": "prelu"}, "hidden_act must be one of gelu, .* but got 'prelu'"),
        ({"hidden_size": "768"}, "hidden_size must be an integer"),
        ({"hidden_size": None}, "hidden_size must be an integer"),
        ({"hidden_size": 100}, "multiple of num_attention_heads, but got 100 and 24"),
        ({"num_attention_heads": 0}, "num_attention_heads must be an integer from 1"),
        ({"num_attention_heads": True}, "num_attention_heads must be an integer"),
        ({"num_attention_heads": 512, "attention_head_size": 512}, r"but got 512 \* 512"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* but got 1000000000"),
        ({"vocab_size": 10**12}, "vocab_size must be"),
        ({"vocab_size": 2**24}, "at most 17,179,869,184 parameters.*Check .*vocab_size"),
        ({"type_vocab_size": 2**24}, "at most .* parameters.*type_vocab_size"),
        ({"hidden_size": 49152}, "at most .* parameters.*hidden_size"),
        ({"num_hidden_layers": 1024}, "at most .* parameters.*num_hidden_layers"),
        ({"intermediate_size": 2**18}, "at most .* parameters.*intermediate_size"),
        (
            {"hidden_size": 4800, "conv_kernel_size": 1023},
            "at most .* parameters.*conv_kernel_size",
        ),
        (
            {"hidden_size": 9600, "num_hidden_layers": 1, "relative_attention": True}
            | {"max_relative_positions": 2**20},
            "at most .* parameters.*max_relative_positions",
        ),
        ({"notes": functools.reduce(lambda x, _: [x], range(10**5), [])}, "notes must be a JSON"),
        ({"position_buckets": 2**20 + 1}, "position_buckets must be"),
        ({"hidden_dropout_prob": 1.0}, "hidden_dropout_prob .* below 1"),
        ({"layer_norm_eps": float("nan")}, "layer_norm_eps must be"),
        ({"relative_attention": "false"}, "relative_attention must be true or false"),
        ({"id2label": ["no", "yes"]}, "id2label must map indices to names"),
        ({"id2label": {1: "yes"}}, "id2label must map indices to names, from 0 on"),
        ({"label2id": {"a": 0, "b": 0}}, "label2id must map names to indices"),
        ({"num_labels": 0}, "num_labels must be an integer from 1"),
        ({"num_labels": 3, "id2label": {0: "a"}}, "num_labels is 3, but id2label names 1"),
        ({"conv_kernel_size": 4}, "conv_kernel_size must be odd"),
        ({"conv_kernel_size": 3, "conv_groups": 7}, "multiple of conv_groups"),
        ({"vocab_size": 5, "pad_token_id": 5}, "pad_token_id must be below vocab_size"),
        ({"callback": print}, "callback must be a JSON value"),
        (
            {"relative_attention": True, "pos_att_type": "c2p", "position_buckets": 1022},
            "max_relative_positions .* at least 513, but got 512",
        ),
    ],
)
def test_bad_fields_are_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        DebertaConfig(**fields)


def test_ten_times_the_largest_published_model_is_accepted():
    xxlarge = {"conv_kernel_size": 3, "relative_attention": True, "position_buckets": 256}
    assert DebertaConfig(**xxlarge, num_hidden_layers=480).num_hidden_layers == 480


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 40).map(lambda power: 2**power)
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "0", "gelu", "c2p", "deberta"]),
    lambda values: st.lists(values) | st.dictionaries(st.sampled_from(["0", "1", "a"]), values),
    max_leaves=3,
)
FIELDS = [field.name for field in dataclasses.fields(DebertaConfig) if field.metadata]


@hypothesis.seed(0)
@hypothesis.settings(max_examples=300, database=None, deadline=None)
@hypothesis.given(st.sampled_from([*FIELDS, "num_labels", "id2label", "label2id"]), JSON_VALUES)
def test_any_value_is_refused_by_name_or_survives_saving(name, value):
    try:
        config = DebertaConfig(**{name: value})
    except ValueError as error:
        assert name in str(error)
    else:
        assert DebertaConfig(**json.loads(json.dumps(config.to_dict()))) == config


def test_import_without_flax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    with pytest.raises(ImportError, match=r"pip install 'jaxops\[models\]'"):
        runpy.run_path(jaxops.models.__file__)
