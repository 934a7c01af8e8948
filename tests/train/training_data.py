"""Small tasks that a tiny model can learn, and a look at a run's first gradients."""

import functools
import itertools
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from text_checkpoints import checkpoint

from jaxops import train
from jaxops.train._loop import _Run

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
QUIET = {"progress": False, "dtype": "float32"}
PROMPTS = {"query": "Who ", "document": "red blue "}

WORDS = ("cat", "dog", "Paris", "night", "street", "wet")
PHRASES = [" ".join(words) for n in (1, 2) for words in itertools.product(WORDS, repeat=n)]
TEXTS = [f"{colour} {phrase}" for phrase in PHRASES for colour in ("red", "blue")]
COLOURS = [text.split()[0] for text in TEXTS]
SENTENCES = [f"{phrase} {last}".split() for phrase in PHRASES for last in ("Paris", "wet")]
TAGS = [["B-LOC" if word == "Paris" else "O" for word in words] for words in SENTENCES]


@functools.cache
def sentence_folder(has_dropout=False):
    """With prompts that its pooling leaves out, a Dense layer, and a length of its own."""
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    bare = checkpoint() if has_dropout else checkpoint(**NO_DROPOUT)
    steps = [
        modules.Transformer(str(bare), max_seq_length=24),
        modules.Pooling(32, ("mean", "max"), include_prompt=False),
        modules.Dense(64, 16),
        modules.Normalize(),
    ]
    model = library.SentenceTransformer(modules=steps, prompts=PROMPTS, device="cpu")
    model.save(str(folder := bare.with_name(f"{bare.name} pooled")), create_model_card=False)
    return folder


def prepared(function, *arguments, **options):
    """The run that this call would make, and its first batch, with the examples in their order."""
    with mock.patch.object(sys.modules[function.__module__], "fit", _Run):
        run = function(*arguments, **{"held_out": 0, "epochs": 1} | QUIET | options)
    return run, next(run._batches.of(run._seen))


def loss_and_gradients(run, step, folder):
    """The gradients are saved in place of the weights, to give them transformers' names."""
    learner = run._learner
    arguments = learner.state.params, learner._frozen, learner._on_devices(step), jax.random.key(0)
    loss, gradients = jax.jit(jax.value_and_grad(learner._loss_of))(*arguments)
    learner.give_pipeline(jax.device_get(gradients))
    run._base.save(folder)
    return float(loss), weights_in(folder)


def weights_in(folder):
    return {
        name: x for file in folder.rglob("*.safetensors") for name, x in load_file(file).items()
    }


def held_out_of(function, *arguments, **options):
    """A result, and the indices of the examples that it was scored on."""
    split, found = train._objective.Objective.split, []

    def spy(*arguments):
        found.extend(split(*arguments))
        return found

    with mock.patch.object(train._objective.Objective, "split", spy):
        result = function(*arguments, **QUIET | options)
    assert np.array_equal(np.sort(np.concatenate(found)), np.arange(len(arguments[1])))
    return result, found[1]
