"""A layer, activations and embeddings give what transformers gives, on real tokens."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import hf_hub_download
from tiny_deberta import V3, quick_jit

import jaxops
from jaxops._layers.activations import ACTIVATIONS, activate
from jaxops.models import DebertaConfig, DebertaLayer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DEBERTA = "cross-encoder/nli-deberta-v3-xsmall"
BERT = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS = [
    # Long enough to reach the logarithmic buckets.
    ("The ferry leaves at dawn, unless the fog hides the harbour wall. " * 12, "A boat may sail."),
    ("It rained.", "The street is dry."),
]

SWITCHES = {
    "v3": {},
    "c2p only": {"pos_att_type": "c2p"},
    "p2c only": {"pos_att_type": ["p2c"], "share_att_key": False},
    "no terms": {"pos_att_type": None},
    "attention_head_size": {"attention_head_size": 8},
    "v1": {"model_type": "deberta", "attention_head_size": 8},
}
MASK = np.array([[1] * 21, [0] * 3 + [1] * 13 + [0] * 5])


def tokenize(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    first, second = map(list, zip(*PAIRS, strict=True))
    return tokenizer(first, second, padding=True, return_tensors="pt")


def random_model(fields):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**fields))
    attention = model.encoder.layer[0].attention
    # transformers' own projection only fits heads that add up to hidden_size.
    attention.output.dense = torch.nn.Linear(attention.self.all_head_size, fields["hidden_size"])
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(name.endswith("LayerNorm.weight")), 0.25)
    return model.eval()


@torch.no_grad()
def assert_first_layers_agree(model, layer, ids, mask):
    states = model(torch.as_tensor(ids), torch.as_tensor(mask), output_hidden_states=True)
    hidden, expected = (state.numpy() for state in states.hidden_states[:2])
    table = model.encoder.get_rel_embedding()
    table = None if table is None else table.detach().numpy()
    # In float32, only the path that builds the weights has kernels.
    call = quick_jit(functools.partial(DebertaLayer.__call__, output_attentions=True))
    result = np.asarray(call(layer, hidden, table, mask)[0])
    np.testing.assert_allclose(result[mask != 0], expected[mask != 0], rtol=0, atol=1e-4)


def first_layer(model, fields, implementation):
    return DebertaLayer.from_state_dict(
        DebertaConfig(**fields),
        {name: tensor.numpy() for name, tensor in model.state_dict().items()},
        prefix="encoder.layer.0.",
        implementation=implementation,
    )


@pytest.mark.hub(DEBERTA)
def test_pretrained_layer(implementation):
    fields = json.loads(Path(hf_hub_download(DEBERTA, "config.json")).read_bytes())
    model = transformers.AutoModel.from_pretrained(DEBERTA, num_hidden_layers=1)
    tokens = tokenize(DEBERTA)
    ids, mask = tokens.input_ids.numpy(), tokens.attention_mask.numpy()
    assert mask.shape[1] > 160 and not mask.all()
    assert_first_layers_agree(model, first_layer(model, fields, implementation), ids, mask)


@pytest.mark.parametrize("switch", SWITCHES)
def test_random_layer(implementation, switch):
    fields = V3 | SWITCHES[switch]
    model = random_model(fields)
    ids = np.random.default_rng(0).integers(8, size=MASK.shape)
    assert_first_layers_agree(model, first_layer(model, fields, implementation), ids, MASK)


def test_dropout_acts_where_transformers_has_it(implementation):
    """Both sides drop every third element, so that their results can be compared."""

    def drop(x, rate):
        keep = np.arange(np.prod(x.shape)).reshape(x.shape) % 3 != 0
        return x * (keep / (1 - rate)).astype(np.float32)

    class FixedDropout(nnx.Dropout):
        def __call__(self, x, **_):
            return drop(x, self.rate)

    fields = V3 | {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.4}
    model = random_model(fields)
    layer = first_layer(model, fields, implementation)
    for name, module in model.encoder.layer[0].named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.forward = lambda x, rate=module.p: torch.as_tensor(drop(x.numpy(), rate))
            *parents, leaf = name.split(".")
            owner = functools.reduce(getattr, parents, layer)
            setattr(owner, leaf, FixedDropout(getattr(owner, leaf).rate, rngs=nnx.Rngs(0)))
    ids = np.random.default_rng(0).integers(8, size=MASK.shape)
    assert_first_layers_agree(model, layer, ids, MASK)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    x = torch.linspace(-6, 6, 49)
    expected = transformers.activations.get_activation(name)(x).numpy()
    result = jax.jit(activate, static_argnums=0)(name, x.numpy())
    np.testing.assert_allclose(result, expected, atol=1e-5)


@torch.no_grad()
@pytest.mark.hub(BERT)
def test_bert_emb_layer_norm_equals_pretrained_embeddings(implementation):
    embeddings = transformers.AutoModel.from_pretrained(BERT, dtype=torch.float32).embeddings
    weights = {name: tensor.numpy() for name, tensor in embeddings.state_dict().items()}
    tokens = tokenize(BERT)
    embedded, lengths = jaxops.bert_emb_layer_norm(
        tokens.input_ids.numpy().T,
        tokens.token_type_ids.numpy().T,
        tokens.attention_mask.numpy().T,
        beta=weights["LayerNorm.bias"],
        gamma=weights["LayerNorm.weight"],
        word_embeddings=weights["word_embeddings.weight"],
        token_type_embeddings=weights["token_type_embeddings.weight"],
        position_embeddings=weights["position_embeddings.weight"],
        implementation=implementation,
    )
    expected = embeddings(input_ids=tokens.input_ids, token_type_ids=tokens.token_type_ids).numpy()
    np.testing.assert_allclose(embedded[..., 0, 0].swapaxes(0, 1), expected, rtol=0, atol=1e-5)
    np.testing.assert_array_equal(lengths[:, 0], tokens.attention_mask.sum(1).numpy())
