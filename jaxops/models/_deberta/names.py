"""Where, and in what layout, a checkpoint of DeBERTa keeps each parameter."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxops._checkpoint.tensors import Checkpoint, ParameterPath, torch_name
from jaxops.models._deberta.config import DebertaConfig

_V1_NAMES = {
    "query_proj.bias": "q_bias",
    "value_proj.bias": "v_bias",
    "pos_key_proj.weight": "pos_proj.weight",
    "pos_query_proj.weight": "pos_q_proj.weight",
    "pos_query_proj.bias": "pos_q_proj.bias",
}
# The rows of v1's `in_proj.weight` are ordered [heads, these three, head_dim].
_V1_IN_PROJ = ("query_proj", "key_proj", "value_proj")

_LEGACY_LM_HEAD, _LM_HEAD = "cls.predictions.", "lm_predictions.lm_head."


class DebertaCheckpoint(Checkpoint[DebertaConfig]):
    config_class = DebertaConfig
    lora_targets = ("query_proj", "value_proj")
    encoder_scope = "deberta."
    task_scopes = ("pooler.", "classifier.", "qa_outputs.")
    pretraining_scopes = (_LEGACY_LM_HEAD, _LM_HEAD, "mask_predictions.")

    def __init__(self, config: DebertaConfig, tensors: Mapping[str, Any], prefix: str = "") -> None:
        super().__init__(config, tensors, prefix)
        self.architecture = "Deberta" if config.is_v1 else "DebertaV2"

    def is_harmless(self, name: str) -> bool:
        # Pretraining adds absolute positions in its decoder, whatever the config says.
        return name.endswith("embeddings.position_embeddings.weight") or super().is_harmless(name)

    def name_of(self, path: ParameterPath) -> str:
        name = torch_name(path)
        if self.config.is_v1:
            *parents, owner, leaf = name.split(".")
            own = "in_proj.weight" if self._is_in_proj(path) else f"{owner}.{leaf}"
            name = ".".join([*parents, _V1_NAMES.get(own, own)])
        if (
            name.startswith(_LEGACY_LM_HEAD)
            and "decoder" not in path
            and not self._has_legacy_lm_head
        ):
            return _LM_HEAD + name.removeprefix(_LEGACY_LM_HEAD).removeprefix("transform.")
        return name

    def read(self, path: ParameterPath, shape: tuple[int, ...]) -> np.ndarray:
        if not self._is_in_proj(path):
            return super().read(path, shape)
        inputs, outputs = shape
        fused = super().read(path, (inputs, 3 * outputs))
        by_head = fused.reshape(inputs, self.config.num_attention_heads, 3, -1)
        return by_head[:, :, _V1_IN_PROJ.index(path[-2])].reshape(shape)

    def to_tensors(self, parameters: Mapping[ParameterPath, np.ndarray]) -> dict[str, np.ndarray]:
        def fused(path: ParameterPath) -> np.ndarray:
            kernels = [parameters[*path[:-2], name, "kernel"] for name in _V1_IN_PROJ]
            by_head = [k.reshape(len(k), self.config.num_attention_heads, -1) for k in kernels]
            return np.stack(by_head, axis=2).reshape(len(kernels[0]), -1)

        return super().to_tensors(
            {path: fused(path) if self._is_in_proj(path) else x for path, x in parameters.items()}
        )

    def _spellings(self, path: ParameterPath) -> Iterator[str]:
        # The newer head always takes the table of words for its decoder.
        has_decoder = self._has_legacy_lm_head
        return (n for n in super()._spellings(path) if has_decoder or ".decoder." not in n)

    @functools.cached_property
    def _has_legacy_lm_head(self) -> bool:
        has_legacy, has_new = self.has_scope(_LEGACY_LM_HEAD), self.has_scope(_LM_HEAD)
        return self.config.legacy if has_legacy == has_new else has_legacy

    def _is_in_proj(self, path: ParameterPath) -> bool:
        return self.config.is_v1 and path[-2] in _V1_IN_PROJ and path[-1] == "kernel"
