"""What a sentence-transformers folder says besides its modules. Each key is followed or refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxops._checkpoint.known_settings import check_settings, encoder_settings, settings_in
from jaxops._checkpoint.text_files import COLBERT_SETTINGS, MODULES, PIPELINE_SETTINGS, read_modules
from jaxops.core.arguments import is_count
from jaxops.text._chat import Chat, find_chat, without_chat
from jaxops.text._scores import SIMILARITIES
from jaxops.text.modules.module import NEXT_LOGITS, SCORES, SENTENCE, TOKENS


class Kind(NamedTuple):
    """What sets one of sentence-transformers' classes apart."""

    # Of ours that stands for it.
    class_name: str
    gives: str
    # Its own keys, in config_sentence_transformers.json and in sentence_bert_config.json.
    keys: tuple[str, ...]
    encoder_keys: tuple[str, ...] = ()
    # The first is the default.
    similarities: tuple[str, ...] = (*SIMILARITIES,)


# The values of `model_type`.
EMBEDDER, RERANKER = "SentenceTransformer", "CrossEncoder"
SPARSE, MULTI_VECTOR = "SparseEncoder", "MultiVectorEncoder"
_BY_ROLE = ("query_length", "document_length", "query_expansion")
_OF_VECTORS = ("similarity_fn_name", "truncate_dim")
KINDS = {
    EMBEDDER: Kind("Embedder", SENTENCE, _OF_VECTORS),
    RERANKER: Kind("Reranker", SCORES, ("activation_fn",)),
    SPARSE: Kind(
        "SparseEmbedder",
        SENTENCE,
        ("similarity_fn_name", "max_active_dims"),
        _BY_ROLE[:2],
        ("dot", *SIMILARITIES),
    ),
    MULTI_VECTOR: Kind(
        "MultiVectorEmbedder", TOKENS, _OF_VECTORS, _BY_ROLE, ("maxsim", "meanmaxsim")
    ),
}
# What PyLate adds to config_sentence_transformers.json.
PYLATES_KEYS = (
    *(*_BY_ROLE, "query_prefix", "document_prefix", "skiplist_words"),
    *("do_query_expansion", "attend_to_expansion_tokens", "attend_to_mask_tokens"),
)
_ENCODER, _CLASSIFIER = "feature-extraction", "sequence-classification"
_MASKED_LM, _CAUSAL_LM = "fill-mask", "text-generation"
# By the model's architecture. Any other is a classifier.
_TASKS = {"Model": _ENCODER, "ForMaskedLM": _MASKED_LM, "ForCausalLM": _CAUSAL_LM}
# What each `transformer_task` takes from the model, and the name that it gives that.
_OUTPUTS = {
    _ENCODER: ("last_hidden_state", TOKENS),
    _CLASSIFIER: ("logits", SCORES),
    _MASKED_LM: ("logits", TOKENS),
    _CAUSAL_LM: ("logits", NEXT_LOGITS),
}
_NOTHING: tuple[Any, ...] = (None, {})
# These choose how to fetch or compute, and not what.
_HOW = (
    *("attn_implementation", "dtype", "torch_dtype", "device_map", "low_cpu_mem_usage"),
    *("add_pooling_layer", "use_safetensors", "reference_compile", "use_cache"),
    *("trust_remote_code", "cache_dir", "local_files_only", "revision", "subfolder", "token"),
)


def kind_of(files: Mapping[str, bytes]) -> str | None:
    """The class of sentence-transformers that saved these files, if any did."""
    fields = settings_in(files, PIPELINE_SETTINGS)
    stated, types = fields.get("model_type"), dict(read_modules(files.get(MODULES, b"[]")))
    if stated == "ColBERT" or "query_prefix" in fields:
        return MULTI_VECTOR
    if stated:
        return stated
    if COLBERT_SETTINGS in files or any(name.startswith("pylate.") for name in types):
        return MULTI_VECTOR
    if any(name.endswith(".SpladePooling") for name in types):
        return SPARSE
    return EMBEDDER if MODULES in files else None


def config_overrides(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The fields of config.json that the encoder's settings change."""
    _, fields = encoder_settings(files)
    changes = fields.get("config_args", fields.get("config_kwargs")) or {}
    return {name: value for name, value in changes.items() if name not in _HOW}


def rerankers_architecture(files: Mapping[str, bytes]) -> str:
    """How the name ends of the model's class. Modules may score an encoder or a causal LM."""
    if MODULES not in files or kind_of(files) != RERANKER:
        return "ForSequenceClassification"
    task = encoder_settings(files)[1].get("transformer_task", _ENCODER)
    return {_CLASSIFIER: "ForSequenceClassification", _CAUSAL_LM: "ForCausalLM"}.get(task, "Model")


def chat_of(model: Any, kind: str) -> Chat | None:
    """The chat template that a task of this kind puts its items through, if any."""
    files = model._encoder._text_files.contents
    return find_chat(
        files,
        2 if kind == RERANKER else 1,
        has_modules=MODULES in files and kind_of(files) == kind,
        may_do_without=model._architecture == "ForSequenceClassification",
    )


def check_kind(files: Mapping[str, bytes], wanted: str) -> None:
    if (kind := kind_of(files)) not in (None, wanted):
        advice = f"Use {KINDS[kind].class_name}." if kind in KINDS else "That is not supported."
        raise ValueError(f"The checkpoint was saved as a {kind}, and not as a {wanted}. {advice}")


class Expansion(NamedTuple):
    """A query is padded to `length` with a `token`, by default the mask, whose vectors count.

    The `strategy` "fixed" also cuts it to that length, and "min" does not. `attend` says whether
    other tokens attend to the padding.
    """

    strategy: str
    length: int
    attend: bool = False
    token: str | None = None

    @classmethod
    def read(cls, name: str, fields: Any) -> Self:
        if not (
            isinstance(fields, dict)
            and fields.keys() <= {*cls._fields}
            and fields.get("strategy") in ("fixed", "min")
            and is_count(fields.get("length"))
            and isinstance(fields.get("attend", False), bool)
            and isinstance(fields.get("token"), str | None)
        ):
            raise ValueError(f"{name} has query_expansion = {fields!r}, which is not supported.")
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class PipelineSettings:
    kind: str
    has_modules: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt_name: str | None = None
    similarity_fn_name: str = "cosine"
    truncate_dim: int | None = None
    activation_fn: str | None = None
    max_active_dims: int | None = None
    max_seq_length: int | None = None
    query_length: int | None = None
    document_length: int | None = None
    query_expansion: Expansion | None = None
    chat: Chat | None = None

    @classmethod
    def read(cls, model: Any, kind: str) -> Self:
        files = model._encoder._text_files.complete()
        task = _TASKS.get(model._architecture, _CLASSIFIER)
        if task == _CLASSIFIER and kind_of(files) == EMBEDDER:
            # A head was trained on an embedder, whose files came along.
            return cls(kind, chat=chat_of(model, kind))
        check_kind(files, kind)
        fields = settings_in(files, PIPELINE_SETTINGS)
        own, similarities = KINDS[kind].keys, KINDS[kind].similarities
        check_settings(
            PIPELINE_SETTINGS,
            fields,
            followed=("model_type", "prompts", "default_prompt_name", *own),
            harmless=("__version__", "requirements", "keep_in_fp32_modules"),
            fixed={"similarity_fn_name": [None, *similarities]},
        )
        stated: dict[str, Any] = {"similarity_fn_name": similarities[0]}
        stated |= {name: fields[name] for name in own if fields.get(name) is not None}
        settings = cls(
            kind,
            MODULES in files,
            tuple((name, text or "") for name, text in (fields.get("prompts") or {}).items()),
            fields.get("default_prompt_name"),
            **stated,
            **_read_encoder_settings(files, model, task, KINDS[kind].encoder_keys),
            chat=chat_of(model, kind),
        )
        settings._check()
        return settings

    def fields(self, prompts: Mapping[str, str] | None) -> dict[str, Any]:
        """Those of config_sentence_transformers.json."""
        return {
            "model_type": self.kind,
            "prompts": dict(self.prompts if prompts is None else prompts),
            "default_prompt_name": self.default_prompt_name,
        } | {name: value for name in KINDS[self.kind].keys if (value := getattr(self, name))}

    def encoder_fields(self, model: Any) -> dict[str, Any]:
        """Those that sentence_bert_config.json needs for this model."""
        own = {name: getattr(self, name) for name in KINDS[self.kind].encoder_keys}
        if self.query_expansion:
            own["query_expansion"] = self.query_expansion._asdict()
        if (task := _TASKS.get(model._architecture, _CLASSIFIER)) != _ENCODER:
            own["transformer_task"] = task
        # Older versions of the library do not know these keys, so they are written only if needed.
        stored = encoder_settings(model._encoder._text_files.contents)[1]
        if self.chat or "modality_config" in stored:
            of_texts, output = _call_for(task)
            chats = {"message": of_texts | {"format": self.chat.format}} if self.chat else {}
            own |= {"modality_config": {"text": of_texts, **chats}, "module_output_name": output}
        return {"max_seq_length": self.max_seq_length} | own

    def length_for(self, role: str | None, usual: int) -> int:
        """The most tokens in a "query", a "document" or any other text."""
        if role != "query":
            return self.document_length or usual if role else usual
        if not (expansion := self.query_expansion):
            return self.query_length or usual
        is_fixed = expansion.strategy == "fixed"
        return expansion.length if is_fixed else max(expansion.length, self.query_length or usual)

    def _check(self) -> None:
        names = ["query", "document", *dict(self.prompts)]
        if self.default_prompt_name not in (None, *names):
            raise ValueError(
                f"{PIPELINE_SETTINGS} has default_prompt_name = {self.default_prompt_name!r}, "
                "but no prompt of that name."
            )
        for name in "truncate_dim", "max_active_dims", "query_length", "document_length":
            if (value := getattr(self, name)) is not None and not is_count(value):
                raise ValueError(f"The checkpoint must have a positive {name}, not {value!r}.")


def _call_for(task: str) -> tuple[dict[str, str], str]:
    """A task's entry in `modality_config`, and its `module_output_name`."""
    method_output, output = _OUTPUTS[task]
    return {"method": "forward", "method_output_name": method_output}, output


def _read_encoder_settings(
    files: Mapping[str, bytes], model: Any, task: str, own: tuple[str, ...]
) -> dict[str, Any]:
    """Checks them, and gives the length and the kind's `own`. The tokenizer follows the rest."""
    name, fields = encoder_settings(files)
    if task == _MASKED_LM and MODULES in files and b"MLMTransformer" not in files[MODULES]:
        fields = {"transformer_task": _ENCODER} | fields  # Which is a Transformer's default.
    of_texts, output = _call_for(task)
    check_settings(
        name,
        without_chat(fields),
        followed=(
            *("max_seq_length", "do_lower_case", "tokenizer_args", "processor_kwargs"),
            *("config_args", "config_kwargs", "model_args", "model_kwargs", *own),
        ),
        harmless=("unpad_inputs", "backend"),
        fixed={
            "transformer_task": [task],
            "module_output_name": [None, output],
            "modality_config": [{"text": of_texts}],
            **{key: _NOTHING for key in _BY_ROLE if key not in own},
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
    found = {key: fields.get(key) for key in own}
    if (expansion := found.get("query_expansion")) is not None:
        found["query_expansion"] = Expansion.read(name, expansion)
    length = of_tokenizer.get("model_max_length") or fields.get("max_seq_length")
    return found | {"max_seq_length": length}
