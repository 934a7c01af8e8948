"""Runs each text class against the oracles' stored answers, with only `jaxops[models]` installed.

The suite's oracles hold some dependencies at older versions than a user gets. This needs none of
them, nor pytest.
"""

import importlib.metadata
import json
from pathlib import Path

import numpy as np

from jaxops import text

HERE = Path(__file__).parent


def is_same(ours, theirs):
    if isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_same(ours[x], theirs[x]) for x in theirs)
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    return np.isclose(ours, theirs, 0, 1e-4) if isinstance(theirs, float) else ours == theirs


if __name__ == "__main__":
    print(*(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "tokenizers")))
    for case in map(json.loads, (HERE / "answers.jsonl").read_text().splitlines()):
        folder = HERE / "checkpoints" / case["checkpoint"]
        task = getattr(text, case["class"])(folder, dtype="float32")
        ours = getattr(task, case["method"])(*case["arguments"])
        if not is_same(ours, case["result"]):
            raise SystemExit(f"{case['class']} gave\n{ours}\nand not\n{case['result']}")
        print(f"{case['class']} is right on {case['checkpoint']}")
