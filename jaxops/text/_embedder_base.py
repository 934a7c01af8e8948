"""What the dense, sparse and multi-vector embedders share: roles, and their lengths."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np

from jaxops._engine.token_lists import IdsError, Texts, TokenLists
from jaxops.core.arguments import is_count
from jaxops.models import AutoModel
from jaxops.text._inputs import TextError, read_texts
from jaxops.text._pipeline_settings import check_kind
from jaxops.text._prompted import ROLES, PromptedTask
from jaxops.text.pipeline import check_modules
from jaxops.text.tokenizer import Side

Vectors = TypeVar("Vectors")
# sentence-transformers' `task`. The command and the server can only name a prompt, so by default
# `run` and `prepare` go by that.
Role = Literal["query", "document", "by prompt"] | None


class EmbedderBase(PromptedTask, Generic[Vectors]):
    _model_class: ClassVar[Any] = AutoModel
    # What the command and the server take a text for, unless they are given a prompt's name.
    usual_role: ClassVar[Role] = None

    @property
    def dimension(self) -> int:
        """The length of a vector."""
        return self._kept(None)

    @property
    def max_length(self) -> int:
        return self.length_for(task="document")

    def encode(self, texts: str | Iterable[str]) -> Vectors:
        raise NotImplementedError

    def encode_query(self, texts: str | Iterable[str], **options: Any) -> Vectors:
        """`encode` as the checkpoint treats queries, and by default with its prompt for them."""
        return self.encode(texts, **_in_role(options, "query"))

    def encode_document(self, texts: str | Iterable[str], **options: Any) -> Vectors:
        """The same for documents."""
        return self.encode(texts, **_in_role(options, "document"))

    def length_for(self, **options: Any) -> int:
        role = self._role(options.get("task", "by prompt"), options.get("prompt_name"))
        stated = self._settings.length_for(role, self._max_length)
        return min(stated, self.model.config.longest_text or stated)

    @classmethod
    def _auto_class(cls, files: Mapping[str, bytes]) -> Any:
        check_kind(files, cls._kind)
        check_modules(files)
        return cls._model_class

    def _embed(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None,
        prompt: str | None,
        task: Role,
        progress: bool | None,
        own: dict[str, Any],
    ) -> Any:
        """The answers for `encode`, which passes on the options of the class's `own`."""
        items, prompt = read_texts("texts", texts), self.prompt_for(prompt_name, prompt)
        return self._answer(items, prompt=prompt, task=task, progress=progress, **own)

    def _read_max_length(self, given: int | None) -> int:
        """One that is given replaces the documents' own length, and bounds the queries'."""
        length, settings = super()._read_max_length(given), self._settings
        if given is not None:
            least = settings.query_expansion.length if settings.query_expansion else 0
            of_queries = settings.query_length and max(min(settings.query_length, length), least)
            settings = dataclasses.replace(settings, query_length=of_queries, document_length=None)
            self._pipeline.settings = settings
        for role in ROLES:
            if self._tokenizer.room(stated := settings.length_for(role, length), 1) < 1:
                raise ValueError(f"The checkpoint's {role} length of {stated} leaves no room.")
        return length

    def _longest_text(self) -> int:
        return max(self.length_for(task=role) for role in (None, *ROLES))

    def _role(self, task: Role, prompt_name: str | None) -> Any:
        if task == "by prompt":
            return prompt_name if prompt_name in ROLES else self.usual_role
        if task not in (None, *ROLES):
            raise ValueError(f'task must be None, "query" or "document", but got {task!r}.')
        return task

    def _read_items(
        self,
        items: Sequence[Any],
        side: Side | None,
        task: Role = "by prompt",
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> tuple[Texts, np.ndarray]:
        """Texts after their prompt, or lists of ids, and which of them are cut."""
        length = self.length_for(task=task, prompt_name=prompt_name)
        usual = self.usual_role if task == "by prompt" else None
        prefix = self.prompt_for(usual if prompt_name is None else prompt_name, prompt)
        if isinstance(items[0], str):
            return self._tokenize(items, side, prefix, length)
        try:
            ids = TokenLists.read("inputs", items, self.model.config.vocab_size)
        except IdsError as error:
            raise TextError(error.index, error.cause) from None
        # These have their special tokens, so the one at the end that is cut stays.
        return Texts(ids.truncated(length, side)), ids.lengths > length

    def _kept(self, truncate_dim: int | None) -> int:
        if truncate_dim is not None and not is_count(truncate_dim):
            raise ValueError(f"truncate_dim must be a positive integer, but got {truncate_dim!r}.")
        width = self._pipeline.width
        return min(width, truncate_dim or self._settings.truncate_dim or width)


def _in_role(options: dict[str, Any], role: str) -> dict[str, Any]:
    has_prompt = options.get("prompt") is not None or options.get("prompt_name") is not None
    return options | {"task": role} | ({} if has_prompt else {"prompt_name": role})
