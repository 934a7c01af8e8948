"""A model and the modules after it, as a sentence-transformers folder lists them."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.typing import ArrayLike

from jaxops._checkpoint.known_settings import encoder_settings, settings_in
from jaxops._checkpoint.saving import as_json
from jaxops._checkpoint.source import CONFIG
from jaxops._checkpoint.text_files import MODULES, PIPELINE_SETTINGS, read_modules
from jaxops._checkpoint.weights import SAFETENSORS
from jaxops._layers.batch import Batch
from jaxops._layers.dropout import DropoutMode
from jaxops.text import modules
from jaxops.text._chat import Chat
from jaxops.text._pipeline_settings import EMBEDDER, KINDS, RERANKER, SPARSE, PipelineSettings
from jaxops.text._tokenizer_files import with_asked_ends
from jaxops.text.modules.module import (
    LIBRARY,
    NEXT_LOGITS,
    SCORES,
    TOKENS,
    WORD_LOGITS,
    Context,
    Folder,
    Module,
)
from jaxops.text.tokenizer import Tokenizer

_TOKENIZER, _SAVED_LENGTH = "tokenizer_config.json", "jaxops_max_length"
_FIRST_MODULES = ("Transformer", "MLMTransformer")
_PYLATES_DENSE = "pylate.models.Dense.Dense"
# What a model that comes with no modules gets.
_USUAL = {EMBEDDER: modules.Pooling, SPARSE: modules.SpladePooling, RERANKER: modules.LogitScore}


class Pipeline(nnx.Module):
    """It can be differentiated, so the modules train with the model.

    Attributes:
        settings: what the folder says of prompts, length and scores. None for a bare model.
    """

    def __init__(
        self, model: Any, steps: Sequence[Module] = (), settings: PipelineSettings | None = None
    ) -> None:
        self.model, self.steps, self.settings = model, nnx.List(steps), settings

    @classmethod
    def from_model(cls, model: Any, kind: str = EMBEDDER) -> Self:
        """With the modules that it was loaded with. A bare model gets the usual one."""
        files = model._encoder._text_files.complete()
        settings = PipelineSettings.read(model, kind)
        listed = check_modules(files) if settings.has_modules else []
        gives, width = _result_of(model)
        steps = []
        for index, (name, path) in enumerate(listed[1:], start=1):
            steps.append(step := modules.MODULES[name](Folder(files, path), width))
            if step.takes != gives:
                raise ValueError(
                    f"Module {index} of {MODULES}, {name}, takes {step.takes} but gets {gives}."
                )
            gives, width = step.gives, step.width
        if not steps and (usual := _USUAL.get(kind)) and usual.takes == gives:
            folder = Folder({f"/{CONFIG}": as_json(_usual_settings(usual, model))}, "")
            steps, gives = [usual(folder, width)], usual.gives
        if gives != (wanted := KINDS[kind].gives):
            raise ValueError(f"The modules of {MODULES} end in {gives}, but must give {wanted}.")
        if steps and steps[0].takes == NEXT_LOGITS:
            if not isinstance(steps[0], modules.LogitScore):
                raise ValueError(f"Module 1 of {MODULES} must be LogitScore, after a causal LM.")
            model.select_tokens(steps[0].token_ids)
        return cls(model, steps, settings)

    @property
    def width(self) -> int:
        return self.steps[-1].width if self.steps else _result_of(self.model)[1]

    @property
    def is_per_text(self) -> bool:
        return self.steps[-1].gives != TOKENS if self.steps else self.model._is_per_text

    @property
    def chat(self) -> Chat | None:
        return self.settings.chat if self.settings else None

    @property
    def excludes_prompt(self) -> bool:
        """As in sentence-transformers, a prompt inside a chat template is always pooled."""
        poolings = (step for step in self.steps if isinstance(step, modules.Pooling))
        return not self.chat and not all(each.includes_prompt for each in poolings)

    @property
    def prompts(self) -> dict[str, str]:
        return dict(self.settings.prompts) if self.settings else {}

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        max_texts: int,
        prompt_lengths: jax.Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> jax.Array:
        """`[rows, max_texts, width]` for packed rows. `prompt_lengths` is `[rows, max_texts]`."""
        batch = Batch.from_mask(input_ids, attention_mask, token_type_ids, max_texts)
        return self.run(batch, prompt_lengths, DropoutMode(deterministic, rngs))

    def run(
        self,
        batch: Batch,
        prompt_lengths: jax.Array | None,
        mode: DropoutMode = DropoutMode(True, None),  # noqa: B008
        stop: int | None = None,
    ) -> jax.Array:
        """The model, and the modules before `stop`."""
        steps, gives = list(self.steps)[:stop], _result_of(self.model)[0]
        if gives == WORD_LOGITS:
            x = self.model._word_logits(batch, mode)
        elif gives == TOKENS and steps:
            x = self.model._apply(batch, mode, steps[0].pick)
        else:
            x = self.model._apply(batch, mode)
        context = Context(batch, prompt_lengths, mode, self.model.settings.implementation)
        for step in steps:
            x = step(x, context)
        return x

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        max_length: int | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> None:
        """As `save_pretrained`, with the modules as they are now and any changed settings."""
        text_files = self.model._encoder._text_files
        files = with_asked_ends(text_files.complete(), self.model.config)
        if self.settings:
            files = self._with_modules(files, self.settings, prompts)
        if max_length:
            files = _with_length(files, max_length)
        model = nnx.clone(self.model)
        model._encoder._text_files = dataclasses.replace(text_files, contents=files, is_final=True)
        model.save_pretrained(folder)

    def _with_modules(
        self, files: dict[str, bytes], settings: PipelineSettings, prompts: Mapping[str, str] | None
    ) -> dict[str, bytes]:
        old = tuple(f"{path}/" for _, path in read_modules(files.get(MODULES, b"[]")))
        files = {name: data for name, data in files.items() if not name.startswith(old)}
        listed = [("", f"{LIBRARY}models.Transformer")]
        for index, step in enumerate(self.steps, start=1):
            listed.append((path := f"{index}_{type(step).__name__}", step.saved_type()))
            files[f"{path}/{CONFIG}"] = as_json(step.config())
            if tensors := {name: np.asarray(x[...]) for name, x in step.tensors().items()}:
                files[f"{path}/{SAFETENSORS}"] = safetensors.numpy.save(tensors, {"format": "pt"})
        files[MODULES] = as_json(
            [
                {"idx": index, "name": str(index), "path": path, "type": name}
                for index, (path, name) in enumerate(listed)
            ]
        )
        name, of_encoder = encoder_settings(files)
        files[name] = as_json(of_encoder | settings.encoder_fields(self.model))
        files[PIPELINE_SETTINGS] = as_json(settings.fields(prompts))
        return files


def check_modules(files: Mapping[str, bytes]) -> list[tuple[str, str]]:
    """The name and the folder of each that modules.json lists. It raises for one that we lack."""
    listed = []
    for index, (name, path) in enumerate(read_modules(files.get(MODULES, b"[]"))):
        is_known = name.startswith(LIBRARY) or name == _PYLATES_DENSE
        allowed, short = modules.MODULES if index else _FIRST_MODULES, name.rpartition(".")[2]
        if not is_known or short not in allowed:
            raise ValueError(
                f"Module {index} of {MODULES} is {name}, but must be {' or '.join(allowed)}."
            )
        listed.append((short, path))
    return listed


def _usual_settings(module: type[Module], model: Any) -> dict[str, Any]:
    """A causal LM is pooled at its last token, and as a reranker it answers "yes" or "no"."""
    files = model._encoder._text_files
    if module is modules.LogitScore:
        find = Tokenizer(files.contents, model.config).library.token_to_id
        for word in filter(lambda word: find(word) is None, ("yes", "no")):
            raise ValueError(
                f"The tokenizer has no token {word!r} for a causal LM to answer with. Save the "
                "model with sentence-transformers, with a LogitScore module that gives the ids."
            )
        return {"true_token_id": find("yes"), "false_token_id": find("no")}
    is_causal = files.is_causal_lm and model.config.to_dict().get("is_causal", True)
    return {"pooling_mode": "lasttoken"} if module is modules.Pooling and is_causal else {}


def _result_of(model: Any) -> tuple[str, int]:
    """Its name and its width."""
    if model._architecture == "Model":
        return TOKENS, model.config.hidden_size
    if model._architecture == "ForMaskedLM":
        return WORD_LOGITS, model.config.vocab_size
    if model._architecture == "ForCausalLM":
        return NEXT_LOGITS, model.config.vocab_size
    return SCORES, model.config.num_labels


def saved_length(files: Mapping[str, bytes]) -> int | None:
    """The `max_length` of the task that saved these files, if one did."""
    return settings_in(files, _TOKENIZER).get(_SAVED_LENGTH)


def _with_length(files: dict[str, bytes], max_length: int) -> dict[str, bytes]:
    """It may stand in three places, each of which overrules the one before."""
    limit = {"model_max_length": max_length}
    changed = {_TOKENIZER: settings_in(files, _TOKENIZER) | limit | {_SAVED_LENGTH: max_length}}
    name, fields = encoder_settings(files)
    if fields:
        nested = {
            n: fields[n] | limit for n in ("tokenizer_args", "processor_kwargs") if fields.get(n)
        }
        changed[name] = fields | {"max_seq_length": max_length} | nested
    return files | {name: as_json(fields) for name, fields in changed.items()}
