"""What a sentence-transformers folder says besides its modules. Each key is followed or refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jaxops._checkpoint.known_settings import check_settings, encoder_settings, settings_in
from jaxops._checkpoint.text_files import MODULES, PIPELINE_SETTINGS
from jaxops.core.arguments import is_count
from jaxops.text._scores import SIMILARITIES
from jaxops.text.modules.module import SCORES, TOKENS

# The values of `model_type`.
EMBEDDER, RERANKER = "SentenceTransformer", "CrossEncoder"
_ADVICE = {EMBEDDER: "Use Embedder.", RERANKER: "Use Reranker."}
_ENCODER, _CLASSIFIER = "feature-extraction", "sequence-classification"
# What each `transformer_task` takes from the model, and the name that it gives that.
_OUTPUTS = {_ENCODER: ("last_hidden_state", TOKENS), _CLASSIFIER: ("logits", SCORES)}
_NOTHING: tuple[Any, ...] = (None, {})
# These choose how to fetch or compute, and not what.
_HOW = (
    *("attn_implementation", "dtype", "torch_dtype", "device_map", "low_cpu_mem_usage"),
    *("add_pooling_layer", "use_safetensors", "reference_compile", "use_cache"),
    *("trust_remote_code", "cache_dir", "local_files_only", "revision", "subfolder", "token"),
)


def kind_of(files: Mapping[str, bytes]) -> str | None:
    """The class of sentence-transformers that saved these files, if any did."""
    stated = settings_in(files, PIPELINE_SETTINGS).get("model_type")
    return stated or (EMBEDDER if MODULES in files else None)


def config_overrides(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The fields of config.json that the encoder's settings change."""
    _, fields = encoder_settings(files)
    changes = fields.get("config_args", fields.get("config_kwargs")) or {}
    return {name: value for name, value in changes.items() if name not in _HOW}


def has_classifier(files: Mapping[str, bytes]) -> bool:
    """Whether a reranker's score comes from the model's own head, and not from modules."""
    if MODULES not in files or kind_of(files) != RERANKER:
        return True
    return encoder_settings(files)[1].get("transformer_task") == _CLASSIFIER


def check_kind(files: Mapping[str, bytes], wanted: str) -> None:
    if (kind := kind_of(files)) not in (None, wanted):
        advice = _ADVICE.get(str(kind), "That kind is not supported.")
        raise ValueError(f"The checkpoint was saved as a {kind}, and not as a {wanted}. {advice}")


@dataclasses.dataclass(frozen=True)
class PipelineSettings:
    kind: str
    has_modules: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt_name: str | None = None
    similarity_fn_name: str = "cosine"
    truncate_dim: int | None = None
    activation_fn: str | None = None
    max_seq_length: int | None = None

    @classmethod
    def read(cls, model: Any, kind: str) -> Self:
        files = model._encoder._text_files.complete()
        task = _ENCODER if model._architecture == "Model" else _CLASSIFIER
        if task == _CLASSIFIER and kind_of(files) == EMBEDDER:
            return cls(kind)  # A head was trained on an embedder, whose files came along.
        check_kind(files, kind)
        fields = settings_in(files, PIPELINE_SETTINGS)
        own = ("similarity_fn_name", "truncate_dim") if kind == EMBEDDER else ("activation_fn",)
        check_settings(
            PIPELINE_SETTINGS,
            fields,
            followed=("model_type", "prompts", "default_prompt_name", *own),
            harmless=("__version__", "requirements", "keep_in_fp32_modules"),
            fixed={"similarity_fn_name": [None, *SIMILARITIES]},
        )
        settings = cls(
            kind,
            MODULES in files,
            tuple((name, text or "") for name, text in (fields.get("prompts") or {}).items()),
            fields.get("default_prompt_name"),
            max_seq_length=_read_encoder_settings(files, model, task),
            **{name: fields[name] for name in own if fields.get(name) is not None},
        )
        settings._check()
        return settings

    def fields(self, prompts: Mapping[str, str] | None) -> dict[str, Any]:
        """Those of config_sentence_transformers.json."""
        own = (
            ("similarity_fn_name", "truncate_dim") if self.kind == EMBEDDER else ("activation_fn",)
        )
        return {
            "model_type": self.kind,
            "prompts": dict(self.prompts if prompts is None else prompts),
            "default_prompt_name": self.default_prompt_name,
        } | {name: value for name in own if (value := getattr(self, name))}

    def encoder_fields(self, model: Any) -> dict[str, Any]:
        """Those that sentence_bert_config.json needs for this model."""
        is_encoder = model._architecture == "Model"
        return {"max_seq_length": self.max_seq_length} | (
            {} if is_encoder else {"transformer_task": _CLASSIFIER}
        )

    def _check(self) -> None:
        names = ["query", "document", *dict(self.prompts)]
        if self.default_prompt_name not in (None, *names):
            raise ValueError(
                f"{PIPELINE_SETTINGS} has default_prompt_name = {self.default_prompt_name!r}, "
                "but no prompt of that name."
            )
        if self.truncate_dim is not None and not is_count(self.truncate_dim):
            raise ValueError(
                f"{PIPELINE_SETTINGS} must have a positive truncate_dim, not {self.truncate_dim!r}."
            )


def _read_encoder_settings(files: Mapping[str, bytes], model: Any, task: str) -> int | None:
    """Checks them, and gives the length that they state. The tokenizer follows its own."""
    name, fields = encoder_settings(files)
    method_output, output = _OUTPUTS[task]
    check_settings(
        name,
        fields,
        followed=(
            *("max_seq_length", "do_lower_case", "tokenizer_args", "processor_kwargs"),
            *("config_args", "config_kwargs", "model_args", "model_kwargs"),
        ),
        harmless=("unpad_inputs", "backend"),
        fixed={
            "transformer_task": [task],
            "module_output_name": [None, output],
            "modality_config": [
                {"text": {"method": "forward", "method_output_name": method_output}}
            ],
            **dict.fromkeys(("query_length", "document_length", "query_expansion"), _NOTHING),
            **dict.fromkeys(("processing_kwargs", "tokenizer_name_or_path"), _NOTHING),
        },
    )
    for key in (fields.get("model_args", fields.get("model_kwargs")) or {}).keys() - {*_HOW}:
        raise ValueError(f"{name} passes {key} to the model, which is not supported.")
    if overrides := config_overrides(files):
        config = model.config
        if config._overridden(config.to_dict(), overrides) != config:
            raise ValueError(
                f"{name} changes the config by {overrides}, but the model was loaded without that. "
                "Pass those keywords to from_pretrained, or give this class the checkpoint's name."
            )
    of_tokenizer = fields.get("tokenizer_args", fields.get("processor_kwargs")) or {}
    return of_tokenizer.get("model_max_length") or fields.get("max_seq_length")
