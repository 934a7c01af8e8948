"""What embedders and rerankers share: a sentence-transformers pipeline, and its prompts."""

import os
from typing import Any, ClassVar

from jaxops.text._pipeline_settings import PipelineSettings
from jaxops.text.pipeline import Pipeline
from jaxops.text.task import Task

# Every checkpoint has a prompt for these, if only an empty one.
ROLES = ("query", "document")


class PromptedTask(Task):
    _kind: ClassVar[str]
    prompts: dict[str, str]

    def prompt_for(self, name: str | None = None, prompt: str | None = None) -> str:
        """What goes before each text, given a call's `prompt_name` and `prompt`."""
        if prompt is not None:
            if not isinstance(prompt, str):
                raise TypeError(f"prompt must be a str, but is {prompt!r}.")
            return prompt
        if name is None:
            return self.prompts.get(self._settings.default_prompt_name or "") or ""
        if name not in (known := sorted({*self.prompts, *ROLES})):
            raise ValueError(f"prompt_name must be one of {known}, but got {name!r}.")
        return self.prompts.get(name) or ""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a sentence-transformers folder, with the weights in their `dtype`."""
        pipeline = self._trained or self._pipeline
        pipeline.save(folder, max_length=self._max_length, prompts=self.prompts)

    @property
    def _settings(self) -> PipelineSettings:
        assert self._pipeline.settings
        return self._pipeline.settings

    def _read_pipeline(self, model: Any) -> Pipeline:
        pipeline = Pipeline.from_model(model, self._kind)
        vars(self)["prompts"] = pipeline.prompts
        return pipeline
