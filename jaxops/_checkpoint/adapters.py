"""LoRA adapters in PEFT's format."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._checkpoint.known_settings import check_settings
from jaxops._checkpoint.source import CONFIG, Source, read_json
from jaxops._checkpoint.tensors import Checkpoint, ParameterPath, as_numpy
from jaxops._checkpoint.text_files import encoder_source
from jaxops._checkpoint.weights import WEIGHT_FILES, LazyTensors, open_tensors

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The config as it was when the adapter was trained, labels and all. PEFT has no place for it.
MODEL_CONFIG = "model_config.json"
# PEFT's task for each kind of model, by how transformers' name for the class ends.
_TRAINED_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_HEADS = _TRAINED_HEADS | {"CAUSAL_LM": "ForCausalLM"}
TASKS = {"Model": "FEATURE_EXTRACTION"} | {head: task for task, head in _HEADS.items()}

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")
_FOLLOWED = (
    *("base_model_name_or_path", "revision", "task_type"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout"),
)
_HARMLESS = (
    # The tensors themselves show these.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # These act only on how an adapter starts, or along with a setting that is refused.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("qalora_group_size", "megatron_core"),
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config"),
)
# Each of these makes an adapter more than a sum of low rank.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config", "megatron_config"),
    *("layer_replication", "target_parameters", "trainable_token_indices", "ensure_weight_tying"),
)
_FIXED: dict[str, Collection[Any]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Other ways to start, such as PiSSA, change the base model's own weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
    **dict.fromkeys(_VARIANTS, (None, False, [], {})),
}


class Factors(NamedTuple):
    """A projection's kernel gains `scale * a @ b`. That share has a `dropout` of its own."""

    a: Any
    b: Any
    scale: float
    dropout: float = 0.0

    def added_to(self, kernel: Any) -> Any:
        """Summed in float32 and rounded once, for NumPy's arrays and JAX's alike."""
        with jax.default_matmul_precision("highest"):
            update = self.a.astype(np.float32) @ self.b.astype(np.float32)
        return (kernel.astype(np.float32) + self.scale * update).astype(kernel.dtype)


def base_of(source: Source) -> Source:
    """Where the model lies that an adapter is for. Without one, that is the source itself."""
    encoder = encoder_source(source)
    file = encoder.get(ADAPTER_CONFIG)
    if not file or (encoder.available(CONFIG) and any(map(encoder.available, WEIGHT_FILES))):
        return source
    fields = read_json(file)
    if not isinstance(name := fields.get("base_model_name_or_path"), str) or not name:
        raise ValueError(
            f"{file} must name its model in base_model_name_or_path, but has {name!r}."
        )
    return Source(name, fields.get("revision"), **source.hub_options)


def read_config(source: Source) -> dict[str, Any]:
    """The fields of the model's config.json, or those of its base as an adapter changes them."""
    source = encoder_source(source)
    fields = read_json(encoder_source(base_of(source)).find(CONFIG))
    if not (adapter := source.get(ADAPTER_CONFIG)):
        return fields
    if file := source.get(MODEL_CONFIG):
        return read_json(file)
    if head := _HEADS.get(str(read_json(adapter).get("task_type"))):
        return fields | {"architectures": [f"PeftModel{head}"]}
    # With no task, an adapter may bring any head to a base that has none.
    classes, heads = fields.get("architectures") or (), tuple(_TRAINED_HEADS.values())
    return fields | {"architectures": [name for name in classes if name.endswith(heads)]}


@dataclasses.dataclass(frozen=True)
class Adapter:
    """By stored name, `tensors` holds the factors and `replaced` whole ones, such as a head's."""

    fields: Mapping[str, Any]
    tensors: Mapping[tuple[str, str], np.ndarray]
    replaced: Mapping[str, np.ndarray]

    @classmethod
    def read(cls, source: Source) -> Self | None:
        source = encoder_source(source)
        if not (file := source.get(ADAPTER_CONFIG)):
            return None
        fields = read_json(file)
        _check_fields(file, fields)
        tensors, replaced = {}, {}
        weights = source.find(*ADAPTER_WEIGHTS)
        for stored, tensor in open_tensors(weights).items():
            name = stored.removeprefix(_PREFIX).replace(".base_layer.", ".")
            if factor := _FACTOR.fullmatch(name):
                tensors[factor[1], factor[2]] = as_numpy(tensor)
            elif ".lora_" in name:
                raise ValueError(f"The adapter has {stored}, but only projections may have LoRA.")
            else:
                replaced[name] = as_numpy(tensor)
        return cls(fields, tensors, replaced)

    def factors(
        self, names: Checkpoint[Any], kernels: Mapping[ParameterPath, tuple[int, ...]]
    ) -> dict[ParameterPath, Factors]:
        """For those of a model's kernels that it adapts, given their shapes."""
        modules = {module.removeprefix(names.encoder_scope): module for module, _ in self.tensors}
        found, unused = {}, set(modules.values())
        for path, (inputs, outputs) in kernels.items():
            if module := modules.get(_module_name(names, path).removeprefix(names.encoder_scope)):
                unused.discard(module)
                a, b = self._pair(module, inputs)
                # B is laid out as its projection's kernel is, which may hold several of ours.
                as_kernel = type(names)(names.config, {names.name_of(path): b})
                b, dropout = (
                    as_kernel.read(path, (len(a), outputs)),
                    self.fields.get("lora_dropout"),
                )
                found[path] = Factors(a.T, b, self._scale(module, len(a)), float(dropout or 0))
        _check_all_found(unused)
        return found

    def merged_into(self, checkpoint: Checkpoint[Any]) -> Mapping[str, Any]:
        """The checkpoint's tensors, of which those that it adapts are sums in float32."""
        tensors = checkpoint.tensors

        def merged(module: str, name: str) -> np.ndarray:
            weight = as_numpy(tensors[name])
            if not jnp.issubdtype(weight.dtype, jnp.floating):
                return weight  # Which is refused as it is read.
            a, b = self._pair(module, *weight.shape[::-1])
            return np.asarray(
                Factors(b, a, self._scale(module, len(a))).added_to(np.float32(weight))
            )

        names = {module: checkpoint.stored_name(f"{module}.weight") for module, _ in self.tensors}
        _check_all_found([module for module, name in names.items() if name not in tensors])
        readers = {name: functools.partial(tensors.__getitem__, name) for name in tensors}
        sums = {name: functools.partial(merged, module, name) for module, name in names.items()}
        return LazyTensors({**readers, **sums})

    def _pair(self, module: str, inputs: int, outputs: int | None = None) -> list[np.ndarray]:
        a, b = (self.tensors.get((module, which), np.empty(0)) for which in "AB")
        if a.shape[1:] != (inputs,) or b.shape != (outputs or len(b), len(a)):
            raise ValueError(
                f"The adapter's {module}.lora_A and lora_B must be [r, {inputs}] and "
                f"[{outputs or 'outputs'}, r], but are {a.shape} and {b.shape}."
            )
        return [a, b]

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self.fields.get("alpha_pattern") or {}).items()
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matching, self.fields.get("lora_alpha", 8))
        return float(alpha / (rank**0.5 if self.fields.get("use_rslora") else rank))


def is_rate(rate: Any) -> bool:
    return isinstance(rate, numbers.Real) and 0 <= float(rate) < 1


def _check_fields(file: Path, fields: Mapping[str, Any]) -> None:
    try:
        stated = {"peft_type": None, **fields}
        check_settings(str(file), stated, followed=_FOLLOWED, harmless=_HARMLESS, fixed=_FIXED)
    except ValueError as error:
        raise ValueError(
            f"{error} Only plain LoRA is: merge the adapter with PEFT's merge_and_unload(), and "
            "save that."
        ) from None
    if not is_rate(rate := fields.get("lora_dropout") or 0):
        raise ValueError(f"{file} has lora_dropout = {rate!r}, which must be from 0 to below 1.")


def _check_all_found(lacking: Collection[str]) -> None:
    if lacking:
        raise ValueError(
            f"The adapter is for {', '.join(sorted(lacking))}, which this model lacks."
        )


def to_peft(
    names: Checkpoint[Any],
    kernels: Mapping[ParameterPath, tuple[int, ...]],
    factors: Mapping[ParameterPath, Factors],
    trained: Mapping[ParameterPath, np.ndarray],
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The fields that say what an adapter holds, and its tensors. `trained` are saved whole."""
    tensors, ranks, alphas = names.to_tensors(trained), {}, {}
    saved_whole = sorted({_whole_module(names, name) for name in tensors})
    for module in dict.fromkeys(_module_name(names, path) for path in factors):
        paths = [path for path in kernels if _module_name(names, path) == module]
        a, by_path, scale = _side_by_side(paths, kernels, factors)
        tensors[f"{module}.lora_A.weight"] = np.ascontiguousarray(a.T)
        (tensors[f"{module}.lora_B.weight"],) = names.to_tensors(by_path).values()
        ranks[module], alphas[module] = a.shape[1], scale * a.shape[1]
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    fields = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": next(iter(factors.values())).dropout,
        "rank_pattern": {module: r for module, r in ranks.items() if r != rank},
        "alpha_pattern": {module: a for module, a in alphas.items() if a != alpha},
        "target_modules": list(ranks),
        "modules_to_save": saved_whole or None,
        "inference_mode": True,
    }
    return fields, {_PREFIX + name: tensor for name, tensor in tensors.items()}


def _side_by_side(
    paths: Iterable[ParameterPath],
    kernels: Mapping[ParameterPath, tuple[int, ...]],
    factors: Mapping[ParameterPath, Factors],
) -> tuple[np.ndarray, dict[ParameterPath, np.ndarray], float]:
    """One pair of factors for projections that are stored as one, whose ranks then add up."""
    own = {path: factors[path] for path in paths if path in factors}
    scale = next(iter(own.values())).scale

    def b_for(path: ParameterPath) -> np.ndarray:
        blocks = [
            f.b * (f.scale / scale)
            if other == path
            else np.zeros((len(f.b), kernels[path][1]), f.b.dtype)
            for other, f in own.items()
        ]
        return np.concatenate(blocks)

    return np.concatenate([f.a for f in own.values()], 1), {p: b_for(p) for p in paths}, scale


def _module_name(names: Checkpoint[Any], path: ParameterPath) -> str:
    return names.name_of(path).removesuffix(".weight")


def _whole_module(names: Checkpoint[Any], tensor: str) -> str:
    is_head = tensor.startswith(names.task_scopes + names.pretraining_scopes)
    return tensor.partition(".")[0] if is_head else tensor.rpartition(".")[0]
