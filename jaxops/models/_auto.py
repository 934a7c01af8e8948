"""Picks a model's family by its `model_type`."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxops._checkpoint.adapters import read_config
from jaxops._checkpoint.loading import load
from jaxops._checkpoint.source import SOURCE_OPTIONS, Source
from jaxops.core.call import Implementation
from jaxops.models import _bert, _deberta, _eurobert, _gemma, _gte, _llama, _modernbert, _nomic_bert
from jaxops.models._bert import VARIANTS

_FAMILIES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(VARIANTS, _bert.MODELS),
    **dict.fromkeys(("deberta", "deberta-v2"), _deberta.MODELS),
    "modernbert": _modernbert.MODELS,
    "nomic_bert": _nomic_bert.MODELS,
    **dict.fromkeys(("gte", "new"), _gte.MODELS),
    **dict.fromkeys(_llama.VARIANTS, _llama.MODELS),
    "eurobert": _eurobert.MODELS,
    "gemma3_text": _gemma.MODELS,
}


class _Auto:
    _architecture: ClassVar[str]

    def __init__(self, *_: Any, **__: Any) -> None:
        name = type(self).__name__
        raise TypeError(f"Make a model with {name}.from_pretrained or {name}.from_config.")

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], **options: Any) -> Any:
        """A model in eval mode. The keywords are those of `DebertaModel.from_pretrained`."""
        source = Source(name_or_folder, **{n: options[n] for n in SOURCE_OPTIONS if n in options})
        model_class = cls._class_for(read_config(source) | options)
        return model_class.from_pretrained(
            name_or_folder, **options | {"revision": source.revision}
        )

    @classmethod
    def _trained(cls, source: Source, overrides: Mapping[str, Any], **options: Any) -> Any:
        """A model that computes what was saved, with a head that was trained for this very job.

        An adapter is merged in float32 as the weights are read, whatever the `param_dtype`.
        """
        fields = read_config(source)
        stored = [name for name in fields.get("architectures") or () if "For" in name]
        if (
            cls is not AutoModel
            and stored
            and not any(n.endswith(cls._architecture) for n in stored)
        ):
            raise ValueError(
                f"{source.name} is a {stored[0]}, so it has no trained head for this job. "
                f"Name a checkpoint that was fine-tuned as a model {cls._architecture}."
            )
        model_class = cls._class_for({**fields, **overrides})
        return load(model_class, source, overrides, for_task=True, **options).model

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        remat: bool = False,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> Any:
        """A model with random parameters, in training mode.

        `config` holds the fields of a config.json, or is another model's `.config`. The other
        arguments are those of `DebertaModel`.
        """
        fields = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(fields, Mapping):
            raise TypeError(
                f"config must hold the fields of a config.json, but is a {type(config).__name__}."
            )
        model_class = cls._class_for(fields)
        config = model_class._checkpoint_class.config_class(**fields)
        return model_class._class_for(config, None)(
            config,
            dtype=dtype,
            param_dtype=param_dtype,
            remat=remat,
            implementation=implementation,
            rngs=rngs,
        )

    @classmethod
    def _class_for(cls, fields: Mapping[str, Any]) -> Any:
        model_type, known = fields.get("model_type"), f"The families are {', '.join(_FAMILIES)}."
        family = _FAMILIES.get(model_type, ()) if isinstance(model_type, str) else ()
        equal = family[0]._checkpoint_class.config_class._equal_code(fields) if family else ()
        if remote := [name for name in _remote_code(fields) if name not in equal]:
            raise ValueError(
                f"The checkpoint needs code of its own (auto_map names {', '.join(remote)}), so a "
                f"plain {model_type} might give other results. {known}"
            )
        if not family:
            raise ValueError(f"The model_type {model_type!r} is not supported. {known}")
        by_head = {model._architecture: model for model in family}
        if cls._architecture not in by_head:
            raise ValueError(
                f"There is no {cls.__name__} for {model_type}. It has "
                f"{', '.join('AutoModel' + head.removeprefix('Model') for head in by_head)}."
            )
        return by_head[cls._architecture]


def _remote_code(fields: Mapping[str, Any]) -> list[str]:
    """The models that an `auto_map` names, each as `module.Class` without its repository."""
    if not isinstance(classes := fields.get("auto_map") or {}, Mapping):
        raise ValueError(f"auto_map must be an object, but is {classes!r}.")
    return [
        str(x).rpartition("--")[2] for auto, x in classes.items() if auto.startswith("AutoModel")
    ]


class AutoModel(_Auto):
    """An encoder: `.last_hidden_state`, and `.pooler_output` if the checkpoint has a pooler."""

    _architecture = "Model"


class AutoModelForSequenceClassification(_Auto):
    """`.logits` for each text."""

    _architecture = "ForSequenceClassification"


class AutoModelForTokenClassification(_Auto):
    """`.logits` for each token."""

    _architecture = "ForTokenClassification"


class AutoModelForQuestionAnswering(_Auto):
    """`.start_logits` and `.end_logits` for each token."""

    _architecture = "ForQuestionAnswering"


class AutoModelForMaskedLM(_Auto):
    """`.logits` for each word at each token."""

    _architecture = "ForMaskedLM"


class AutoModelForCausalLM(_Auto):
    """`.logits` for the word that would follow each text. `select_tokens(ids)` picks the words."""

    _architecture = "ForCausalLM"
