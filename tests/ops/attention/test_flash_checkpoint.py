"""Flash attention on a trained model's activations, whose scores dwarf random ones."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from flash_checks import Problem
from huggingface_hub import hf_hub_download
from oracles import layer_norm
from safetensors import safe_open
from tokenizers import Tokenizer

CHECKPOINT = "cross-encoder/nli-deberta-v3-xsmall"
HEADS, EPS = 6, 1e-7
TEXTS = [
    "The ferry leaves at dawn, unless fog hides the harbour wall. Last winter it stayed in port "
    "for nine days, and the island's only shop ran out of flour, then of candles. " * 5,
    "It rained all night, and by seven the river had reached the bridge.",
]

pytestmark = pytest.mark.hub(CHECKPOINT)
fetch = functools.partial(hf_hub_download, CHECKPOINT)


@functools.cache
def first_layer():
    """The five arrays that the first layer's attention gets, and its mask."""
    tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
    texts = [tokenizer.encode(text).ids for text in TEXTS]
    ids = [[*text, *[0] * (len(texts[0]) - len(text))] for text in texts]
    with safe_open(fetch("model.safetensors"), "numpy") as file:

        def weights(module):
            return [file.get_tensor(f"deberta.{module}.{part}") for part in ("weight", "bias")]

        def project(x, name):
            weight, bias = weights(f"encoder.layer.0.attention.self.{name}_proj")
            return (x @ weight.T + bias).reshape(*x.shape[:-1], HEADS, -1)

        words = file.get_slice("deberta.embeddings.word_embeddings.weight")
        embedded = np.array([[words[token] for token in row] for row in ids])
        hidden = layer_norm(embedded, *weights("embeddings.LayerNorm"), EPS)
        table = file.get_tensor("deberta.encoder.rel_embeddings.weight")
        relative = layer_norm(table, *weights("encoder.LayerNorm"), EPS)
        arrays = {name[0]: project(hidden, name) for name in ("query", "key", "value")}
        arrays |= {f"pos_{name[0]}": project(relative, name) for name in ("query", "key")}
    return arrays, np.array(ids) != 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_first_layer(flash, dtype):
    arrays, mask = first_layer()
    arguments = {name: x.astype(jnp.dtype(dtype)) for name, x in arrays.items()}
    Problem(arguments | {"mask": mask}, through=["out"]).check_gradients(flash)
