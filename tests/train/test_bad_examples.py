"""What cannot be trained on is refused before a model is loaded, by its index."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from text_checkpoints import checkpoint
from training_data import COLOURS, QUIET, TEXTS, sentence_folder, weights_in

from jaxops import train
from jaxops.models import AutoModel

ABC, PAIRS = ["a", "b", "c"], [("q", "a"), ("q", "b"), ("q", "c")]
WORDS = [["a"], ["b", "c"], ["d"]]
BAD_THIRD = [
    ("classifier", ABC, ["x", "y", None], "the label is missing"),
    ("classifier", ABC, ["x", "y", " "], "the label is missing"),
    ("classifier", ABC, ["x", "y", np.nan], "the label is missing"),
    ("classifier", ABC, [0, 1, np.nan], "the label is missing"),
    ("classifier", np.array(ABC), np.array([0.5, 1, np.inf]), "must be a finite number"),
    ("classifier", ABC, [0.5, 1, "high"], "must be a finite number"),
    ("classifier", ABC, ["x", "y", 0.5], "must be a name or an integer"),
    ("classifier", ABC, ["x", "y", ["x"]], "must be a name or an integer"),
    ("classifier", ABC, [["x"], [], "y"], "must be a list"),
    ("classifier", ABC, [[0, 1], [1, 0], [1, 1]], "not 0s and 1s"),
    ("classifier", ABC, ["yes", "no", "Yes."], "'Yes.' was spelt 'yes' before"),
    ("classifier", ABC, ["1", "10", "1.0"], "'1.0' was spelt '1' before"),
    ("classifier", ["a", "b", ""], ABC, "the text is missing"),
    ("classifier", ["a", "b", None], ABC, "the text is missing"),
    ("classifier", ["a", "b", "\ud83d"], ABC, "lone surrogate"),
    ("classifier", [*PAIRS[:2], "ab"], ABC, "the pair must be two texts"),
    ("embedder", ABC, ["x", "y", 3], "the positive must be a str"),
    ("embedder", ABC, ABC, ["x", "y", None], "the negative is missing"),
    ("embedder", ABC, ABC, ["x", "y", ["x", "y"]], "2 negatives, but the first has 1"),
    ("embedder", ABC, ABC, ["x", "y", "c"], "its positive is also its negative"),
    ("reranker", PAIRS, [0, 1, 5], "a number from 0 to 1, but is 5"),
    ("reranker", PAIRS, [0, 1, np.nan], "the score is missing"),
    ("tagger", WORDS, [["O"], ["O", "B-X"], ["O", "O"]], "1 words, but 2 labels"),
    ("tagger", WORDS, [["O"], ["O", "B-X"], [0]], "a name, such as O or B-LOC"),
    ("tagger", WORDS, [["O"], ["O.", "B-X"], ["b-x"]], "'b-x' was spelt 'B-X' before"),
    ("tagger", WORDS, [["O"], ["O", "B-X"], "O"], "must be a list"),
    ("tagger", [*WORDS[:2], "d"], [["O"], ["O", "B-X"], ["O"]], "must be a list of words"),
]
BAD_AS_A_WHOLE = [
    ("classifier", [], [], "no examples"),
    ("classifier", ABC, ["x", "y"], "texts_or_pairs has 3, labels has 2"),
    ("classifier", ABC, ["x"] * 3, "Every example has the label 'x'"),
    ("classifier", ABC, [1.0] * 3, "Every example has the label 1.0"),
    ("classifier", ABC, [[0, 1], [1, 0], [0, 1]], "Every example has the labels"),
    ("embedder", ABC, ["x"] * 3, "Every example has the positive 'x'"),
    ("embedder", ["x"] * 3, ABC, "Every example has the anchor 'x'"),
    ("reranker", PAIRS, [1] * 3, "Every example has the score 1.0"),
    ("tagger", WORDS, [["O"], ["O", "O"], ["O"]], "Every example has the label 'O'"),
]


@pytest.mark.parametrize("case", BAD_THIRD)
def test_a_bad_example_is_named(case):
    task, *columns, cause = case
    with pytest.raises(train.ExampleError, match=f"index 2: .*{re.escape(cause)}") as caught:
        getattr(train, task)("./never loaded", *columns)
    assert caught.value.index == 2


@pytest.mark.parametrize("case", BAD_AS_A_WHOLE)
def test_examples_that_teach_nothing(case):
    task, *columns, cause = case
    with pytest.raises(ValueError, match=re.escape(cause)):
        getattr(train, task)("./never loaded", *columns)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("epochs", 0), ("epochs", 1.5), ("batch_size", 0), ("batch_size", 1), ("held_out", 1)],
        *[("learning_rate", -1), ("learning_rate", np.nan), ("seed", -1), ("lora", "yes")],
        *[("dtype", "float16"), ("max_length", 0)],
    ],
)
def test_a_bad_keyword(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        train.embedder("./never loaded", ABC, ABC, **{name: value})


@pytest.mark.parametrize("dimensions", [[], [17], [8, 0], 8])
def test_bad_dimensions(dimensions):
    with pytest.raises(ValueError, match="dimensions must list integers from 1 to 16"):
        train.embedder(sentence_folder(), ABC, ABC, dimensions=dimensions)


@pytest.mark.parametrize("kind", ["SparseEncoder", "MultiVectorEncoder", "CrossEncoder"])
def test_another_kind_of_checkpoint_is_refused_by_name(tmp_path, kind):
    folder = shutil.copytree(sentence_folder(), tmp_path / "other")
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(ValueError, match=kind):
        train.embedder(folder, ABC, ABC)


def test_a_projection_that_would_be_lost_is_refused(tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "projected")
    tensors = weights_in(folder) | {"projection.weight": np.ones((8, 32), np.float32)}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"projection\.weight"):
        train.embedder(folder, ABC, ABC)


def test_a_model_in_memory_is_refused():
    with pytest.raises(TypeError, match="save_pretrained"):
        train.embedder(AutoModel.from_pretrained(checkpoint()), ABC, ABC)


@pytest.mark.parametrize(
    "epochs", [1, pytest.param(5, marks=pytest.mark.full)], ids=["in the last step", "earlier"]
)
def test_a_loss_that_stops_being_finite(epochs):
    options = {"learning_rate": 1e30, "held_out": 0, "epochs": epochs}
    with pytest.raises(ValueError, match=f"stopped being finite by step {min(epochs, 2)} of"):
        train.classifier(checkpoint(), TEXTS[:8], COLOURS[:8], **options, **QUIET)
