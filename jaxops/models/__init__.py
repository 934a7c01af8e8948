"""Encoders in Flax NNX, built on the ops."""

from importlib.metadata import version as _version
from importlib.util import find_spec as _find_spec

try:
    from flax import nnx as _nnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxops.models needs Flax. Install it with: pip install 'jaxops[models]'", name=error.name
    ) from error
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"jaxops.models needs Flax, and Flax {_version('flax')} cannot be imported with jax "
        f"{_version('jax')}: {error}. Upgrade Flax or, if it is the newest, install an earlier jax."
    ) from error

for _name in ("filelock", "huggingface_hub", "safetensors", "tokenizers", "tqdm"):
    if not _find_spec(_name):
        raise ModuleNotFoundError(
            f"jaxops.models needs {_name}. Install it with: pip install 'jaxops[models]'",
            name=_name,
        )

from jaxops._layers.lora import add_lora
from jaxops.models._auto import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from jaxops.models._deberta.config import DebertaConfig
from jaxops.models._deberta.heads import (
    DebertaForMaskedLM,
    DebertaForQuestionAnswering,
    DebertaForSequenceClassification,
    DebertaForTokenClassification,
)
from jaxops.models._deberta.layer import DebertaLayer
from jaxops.models._deberta.model import DebertaModel
from jaxops.models._epoch import Epoch
from jaxops.models._packing import pack
from jaxops.models._predictor import Predictor

__all__ = [
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForQuestionAnswering",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
    "DebertaConfig",
    "DebertaForMaskedLM",
    "DebertaForQuestionAnswering",
    "DebertaForSequenceClassification",
    "DebertaForTokenClassification",
    "DebertaLayer",
    "DebertaModel",
    "Epoch",
    "Predictor",
    "add_lora",
    "pack",
]
