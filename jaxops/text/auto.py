"""Which text class a checkpoint's files call for."""

import os
import re
from pathlib import Path
from typing import Any

from jaxops._checkpoint.adapters import read_config
from jaxops._checkpoint.colbert import is_stanfords
from jaxops._checkpoint.labels import stated_count
from jaxops._checkpoint.loading import is_causal_lm, text_files_of
from jaxops._checkpoint.source import Source
from jaxops._checkpoint.text_files import MODULES
from jaxops._checkpoint.warning import warn
from jaxops.text._chat import is_for_pairs_alone
from jaxops.text._classifier import Classifier
from jaxops.text._embedder import Embedder
from jaxops.text._entity_tagger import EntityTagger
from jaxops.text._multi_vector_embedder import MultiVectorEmbedder
from jaxops.text._pipeline_settings import EMBEDDER, MULTI_VECTOR, RERANKER, SPARSE, kind_of
from jaxops.text._question_answerer import QuestionAnswerer
from jaxops.text._reranker import Reranker
from jaxops.text._sparse_embedder import SparseEmbedder

_BY_KIND: dict[Any, Any] = {
    RERANKER: Reranker,
    SPARSE: SparseEmbedder,
    MULTI_VECTOR: MultiVectorEmbedder,
}
# By how the name of the checkpoint's class ends. Any other is an embedder.
_BY_HEAD = {
    "ForSequenceClassification": Classifier,
    "ForTokenClassification": EntityTagger,
    "ForQuestionAnswering": QuestionAnswerer,
}


def task_class(name: str | os.PathLike[str], revision: str | None = None) -> Any:
    """A classifier with one label is a reranker, as is a causal LM whose template needs a pair."""
    source = Source(name, revision)
    if (found := _by_kind(source)) is not Embedder:
        return found
    files = text_files_of(source).contents
    if is_causal_lm(source) and is_for_pairs_alone(files):
        return Reranker
    fields = read_config(source)
    stored = fields.get("architectures") or ()
    if kind_of(files) == EMBEDDER:  # GTE's multilingual one lists a tagger second.
        stored = stored[:1]
    heads = (task for end, task in _BY_HEAD.items() for each in stored if each.endswith(end))
    task = next(heads, Embedder)
    return Reranker if task is Classifier and stated_count(fields) == 1 else task


def embedder_class(
    name: str | os.PathLike[str], revision: str | None = None, pooling: str | None = None
) -> Any:
    """One of the three. For any other checkpoint it is `Embedder`, which may then refuse it.

    `pooling` is the command's flag, for files that would suit a dense and a sparse embedder alike.
    """
    found = _by_kind(source := Source(name, revision))
    if found is not Embedder or not _is_bare_masked_lm(source):
        return Embedder if found is Reranker else found
    if pooling is None:
        doubt = f"{name} is a masked LM with no {MODULES}"
        if re.search("splade|sparse", Path(name).resolve().name, re.IGNORECASE):
            raise ValueError(
                f"{doubt}. Pass --pooling splade for sparse vectors, or --pooling mean for dense."
            )
        warn(f"{doubt}, so it gets --pooling mean. If it is a SPLADE, pass --pooling splade.")
    return SparseEmbedder if pooling == "splade" else Embedder


def _is_bare_masked_lm(source: Source) -> bool:
    if MODULES in text_files_of(source).contents:
        return False
    return any(x.endswith("ForMaskedLM") for x in read_config(source).get("architectures") or ())


def _by_kind(source: Source) -> Any:
    """As sentence-transformers saved it. With a Router, there is no config.json to read."""
    kind = kind_of(text_files_of(source).contents)
    if kind in (None, EMBEDDER) and is_stanfords(read_config(source)):
        return MultiVectorEmbedder
    return _BY_KIND.get(kind, Embedder)
