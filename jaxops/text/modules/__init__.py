"""The modules that may follow the encoder in a sentence-transformers folder."""

from jaxops.text.modules.dense import Dense
from jaxops.text.modules.dropout import Dropout
from jaxops.text.modules.layer_norm import LayerNorm
from jaxops.text.modules.logit_score import LogitScore
from jaxops.text.modules.module import Module
from jaxops.text.modules.multi_vector_mask import MultiVectorMask
from jaxops.text.modules.normalize import Normalize
from jaxops.text.modules.pooling import Pooling
from jaxops.text.modules.splade_pooling import SpladePooling

# By the last word of the type in modules.json.
MODULES: dict[str, type[Module]] = {
    module.__name__: module
    for module in (
        *(Dense, Dropout, LayerNorm, LogitScore, MultiVectorMask, Normalize),
        *(Pooling, SpladePooling),
    )
}
