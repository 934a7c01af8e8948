"""Gives each text class a `run` that reports on its texts, rather than warn or raise."""

import argparse
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

# By how the checkpoint's class ends. Any other is an embedder.
_CLASSES = {
    "ForSequenceClassification": "Classifier",
    "ForTokenClassification": "EntityTagger",
    "ForQuestionAnswering": "QuestionAnswerer",
}


class Adapted:
    def __init__(self, task: Any, options: argparse.Namespace) -> None:
        self._task, self._lock = task, threading.Lock()
        self.max_length, self.dtype = task.max_length, task.model.dtype
        self.labels = getattr(task, "_labels", ())
        self.origin = str(Path(options.model).resolve()), options.revision

    def run(self, items: list[Any], **keywords: Any) -> Any:
        from jaxops.text._inputs import CutWarning

        task = self._task
        call = getattr(task, "encode", None) or getattr(task, "predict", task)
        columns = [items]
        if type(task).__name__ == "QuestionAnswerer":
            columns = [[pair[side] for pair in items] for side in (0, 1)]
        with self._lock, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CutWarning)
            answers = call(*columns, **keywords)
        cut = sum(getattr(each.message, "count", 0) for each in caught)
        return SimpleNamespace(
            answers=answers, is_finite=np.ones(len(items), bool), is_cut=np.arange(len(items)) < cut
        )


def class_name(options: argparse.Namespace) -> str:
    from jaxops._checkpoint.adapters import read_config
    from jaxops._checkpoint.source import Source

    classes = read_config(Source(options.model, options.revision, None)).get("architectures") or ()
    names = (name for end, name in _CLASSES.items() for each in classes if each.endswith(end))
    return next(names, "Embedder")
