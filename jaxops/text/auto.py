"""Which text class a checkpoint's files call for."""

import os
from typing import Any

from jaxops._checkpoint.adapters import read_config
from jaxops._checkpoint.labels import stated_count
from jaxops._checkpoint.loading import text_files_of
from jaxops._checkpoint.source import Source
from jaxops.text._classifier import Classifier
from jaxops.text._embedder import Embedder
from jaxops.text._entity_tagger import EntityTagger
from jaxops.text._pipeline_settings import RERANKER, kind_of
from jaxops.text._question_answerer import QuestionAnswerer
from jaxops.text._reranker import Reranker

# By how the name of the checkpoint's class ends. Any other is an embedder.
_BY_HEAD = {
    "ForSequenceClassification": Classifier,
    "ForTokenClassification": EntityTagger,
    "ForQuestionAnswering": QuestionAnswerer,
}


def task_class(name: str | os.PathLike[str], revision: str | None = None) -> Any:
    """A classifier with one label is a reranker."""
    source = Source(name, revision)
    fields = read_config(source)
    stored = fields.get("architectures") or ()
    heads = (task for end, task in _BY_HEAD.items() for each in stored if each.endswith(end))
    task = next(heads, Embedder)
    is_reranker = task is Classifier and stated_count(fields) == 1
    return Reranker if is_reranker or kind_of(text_files_of(source).contents) == RERANKER else task
