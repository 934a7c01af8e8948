"""DeBERTa in Flax NNX, built on the ops."""

try:
    import flax as _flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxops.models needs Flax. Install it with: pip install 'jaxops[models]'", name=error.name
    ) from error

from jaxops.models._config import DebertaConfig
from jaxops.models._heads import (
    DebertaForMaskedLM,
    DebertaForQuestionAnswering,
    DebertaForSequenceClassification,
    DebertaForTokenClassification,
)
from jaxops.models._layer import DebertaLayer
from jaxops.models._model import DebertaModel
from jaxops.models._packing import pack
from jaxops.models._predictor import Predictor

__all__ = [
    "DebertaConfig",
    "DebertaForMaskedLM",
    "DebertaForQuestionAnswering",
    "DebertaForSequenceClassification",
    "DebertaForTokenClassification",
    "DebertaLayer",
    "DebertaModel",
    "Predictor",
    "pack",
]
