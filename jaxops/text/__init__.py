"""From texts to answers: embeddings, scores, labels, entities and spans."""

import jaxops.models  # noqa: F401  First, since it says what to install.
from jaxops.text._classifier import Classifier
from jaxops.text._embedder import Embedder
from jaxops.text._entity_tagger import EntityTagger
from jaxops.text._multi_vector_embedder import MultiVectorEmbedder
from jaxops.text._question_answerer import QuestionAnswerer
from jaxops.text._reranker import Reranker
from jaxops.text._sparse_embedder import SparseEmbedder
from jaxops.text.training import tokenize, tokenize_words
from jaxops.text.zero_shot import ZeroShotClassifier

__all__ = [
    "Classifier",
    "Embedder",
    "EntityTagger",
    "MultiVectorEmbedder",
    "QuestionAnswerer",
    "Reranker",
    "SparseEmbedder",
    "ZeroShotClassifier",
    "tokenize",
    "tokenize_words",
]
