"""A checkpoint of ModernBERT has the names of the parameter tree."""

from jaxops._checkpoint.tensors import Checkpoint, ParameterPath, torch_name
from jaxops.models._modernbert.config import ModernBertConfig


class ModernBertCheckpoint(Checkpoint[ModernBertConfig]):
    config_class = ModernBertConfig
    words = ("embeddings", "tok_embeddings", "embedding")
    decoder, decoder_bias = ("decoder",), ("decoder", "bias")
    layers, layer_norm = ("layers",), ("mlp_norm",)
    lora_targets = ("Wqkv",)

    architecture = "ModernBert"
    encoder_scope = "model."
    task_scopes = ("classifier.",)
    pretraining_scopes = ("head.", "decoder.")

    def name_of(self, path: ParameterPath) -> str:
        return torch_name(path)
