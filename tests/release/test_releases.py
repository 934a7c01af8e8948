"""What each release offered still works. The folders here were written by record.py."""

import json
from pathlib import Path

import numpy as np
import pytest
from record import logits_of, results_of, signatures, state_of

import jaxops.models

pytestmark = pytest.mark.smoke

HERE = Path(__file__).parent
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def read(file):
    return json.loads(file.read_bytes())


def every(pattern):
    files = sorted(HERE.glob(pattern))
    assert files
    return pytest.mark.parametrize(
        "file", files, ids=lambda f: f.parent.relative_to(HERE).as_posix()
    )


def accepts_every_old_call(old, new):
    def positional(parameters):
        return [p for p in parameters if p.endswith(POSITIONAL)]

    are_optional = all("=" in p or p.startswith("*") for p in new if p not in old)
    keeps_order = positional(new)[: len(positional(old))] == positional(old)
    return set(old) <= set(new) and are_optional and keeps_order


@every("*/signatures.json")
def test_calls_that_worked_still_do(file):
    released, current = read(file), signatures()
    assert released.keys() - current.keys() == set()
    broken = {
        name: (old, current[name])
        for name, old in released.items()
        if old is not None and not accepts_every_old_call(old, current[name] or [])
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("new", "is_accepted"),
    [
        (["a POSITIONAL_OR_KEYWORD", "b=1 KEYWORD_ONLY", "c=2 KEYWORD_ONLY"], True),
        (["a POSITIONAL_OR_KEYWORD", "b=2 KEYWORD_ONLY"], False),
        (["a POSITIONAL_OR_KEYWORD", "b=1 KEYWORD_ONLY", "c KEYWORD_ONLY"], False),
        (["c=2 POSITIONAL_OR_KEYWORD", "a POSITIONAL_OR_KEYWORD", "b=1 KEYWORD_ONLY"], False),
    ],
)
def test_what_counts_as_a_break(new, is_accepted):
    old = ["a POSITIONAL_OR_KEYWORD", "b=1 KEYWORD_ONLY"]
    assert accepts_every_old_call(old, new) == is_accepted


@every("*/parameter_trees.json")
def test_parameter_trees_are_unchanged(file):
    for name, released in read(file).items():
        assert state_of(name, released["config"]) == released["state"], name


@every("*/*/expected.json")
@pytest.mark.filterwarnings("ignore:1 text was cut")
def test_a_saved_checkpoint_gives_the_results_that_it_gave(file, monkeypatch):
    monkeypatch.chdir(file.parent)  # An adapter names its base from there.
    expected = read(file)
    load = getattr(jaxops.models, expected["class"]).from_pretrained
    logits = logits_of(load(file.parent, implementation="xla"), expected["inputs"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-5)
    if "task" in expected:
        results = results_of(expected["task"], file.parent, expected["texts"])
        np.testing.assert_allclose(results, expected["results"], atol=1e-5)
