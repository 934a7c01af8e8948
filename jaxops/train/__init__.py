"""From examples to a trained text class, on packed batches over all devices.

    from jaxops import train

    classifier = train.classifier("sentence-transformers/all-MiniLM-L6-v2", texts, labels)
    classifier.save("tuned")

`Options` has the keywords of all four functions. A result's `metrics` are its held-out scores.
"""

try:
    import optax  # type: ignore[import-untyped]  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(f"Training needs {error.name}: pip install 'jaxops[train]'") from error

from jaxops.train._classifier import classifier
from jaxops.train._embedder import embedder
from jaxops.train._examples import ExampleError
from jaxops.train._options import Options
from jaxops.train._reranker import reranker
from jaxops.train._tagger import tagger

__all__ = ["ExampleError", "Options", "classifier", "embedder", "reranker", "tagger"]
