"""A vector for each text, as a sentence-transformers folder defines it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxops._checkpoint.adapters import base_of
from jaxops._checkpoint.source import CONFIG, Source, read_json
from jaxops._checkpoint.text_files import MODULES, read_modules
from jaxops._engine.token_lists import Texts, TokenLists, ranges
from jaxops.core.arguments import is_count
from jaxops.models._auto import AutoModel
from jaxops.text._inputs import read_texts
from jaxops.text._sentence_modules import Dense, Normalize, Pooling, SentenceModel
from jaxops.text.task import Encoded, Job

_LIBRARY = "sentence_transformers."
# Settings of the encoder's module that would change the result, with the values that do not.
_USUAL = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    **dict.fromkeys(("processing_kwargs", "query_length", "document_length", "query_expansion")),
}


class Embedder(Job):
    """Runs the modules of the folder's modules.json. Without one, it takes the tokens' mean.

    Attributes:
        prompts: the checkpoint's, by name.
    """

    _auto = AutoModel
    _tokens_per_text = 8

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> np.ndarray:
        """float32 `[N, E]`, or `[E]` for one `str`.

        Args:
            texts: any that are longer than `max_length` are cut.
            prompt_name: picks one of `prompts` to go before each text.
            prompt: goes before each text instead.
            normalize_embeddings: whether each vector is scaled to a length of 1, last of all.
            truncate_dim: how many of a vector's first entries to keep.
        """
        if truncate_dim is not None and not is_count(truncate_dim):
            raise ValueError(f"truncate_dim must be a positive integer, but got {truncate_dim!r}.")
        kept = slice(truncate_dim or self._settings.get("truncate_dim"))
        prefix = self._prompt(prompt_name, prompt)
        excluded = 0 if self._pooling.includes_prompt or not prefix else self._prompt_length(prefix)

        def encode(chunk: Sequence[str]) -> Encoded:
            encoded = self._encode([prefix + text for text in chunk], lambda x: x[:, kept])
            if excluded:
                ids = encoded.texts.ids
                marks = (ranges(0, ids.lengths) < excluded).astype(np.int32)
                encoded.texts = Texts(ids, TokenLists.end_to_end(marks, ids.lengths))
            return encoded

        chunks = self._run(read_texts("texts", texts), encode)
        vectors = np.concatenate(chunks or [np.empty((0, self._width), np.float32)[:, kept]])
        if normalize_embeddings:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[0] if isinstance(texts, str) else vectors

    def encode_query(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """`encode`, by default with the checkpoint's prompt for queries."""
        return self.encode(texts, **self._with_prompt(options, "query"))

    def encode_document(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """`encode`, by default with its prompt for documents."""
        return self.encode(texts, **self._with_prompt(options, "document"))

    def _with_prompt(self, options: dict[str, Any], name: str) -> dict[str, Any]:
        if options.get("prompt") is not None or options.get("prompt_name") is not None:
            return options
        return options | {"prompt_name": name}

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if not isinstance(prompt, str):
                raise TypeError(f"prompt must be a str, but is {prompt!r}.")
            return prompt
        if name is None:
            return self.prompts.get(self._settings.get("default_prompt_name", "")) or ""
        if name not in (*self.prompts, "query", "document"):
            raise ValueError(f"prompt_name must be one of {[*self.prompts]}, but got {name!r}.")
        return self.prompts.get(name) or ""

    def _prompt_length(self, prompt: str) -> int:
        return self._tokenizer.special_tokens(1)[0] + self._tokenizer.pieces([prompt]).tokens.size

    def _locate(self, source: Source) -> Source:
        def optional(source: Source, name: str) -> dict[str, Any]:
            return read_json(file) if (file := source.get(name)) else {}

        # An adapter may leave the pipeline to its base.
        given, source = source, source if source.get(MODULES) else base_of(source)
        modules = read_modules(file.read_bytes()) if (file := source.get(MODULES)) else []
        kinds = [
            kind.rpartition(".")[2] if kind.startswith(_LIBRARY) else kind for kind, _ in modules
        ]
        for index, kind in enumerate(kinds):
            if kind not in (["Transformer"], ["Pooling"], ["Dense", "Normalize"])[min(index, 2)]:
                raise ValueError(
                    f"Module {index} of {MODULES} is {modules[index][0]}. An embedder must be a "
                    "Transformer and a Pooling, followed by any of Dense and Normalize."
                )
        folders = [folder for _, folder in modules]
        self._pooling = Pooling(
            read_json(source.find(f"{folders[1]}/{CONFIG}")) if folders[1:] else {}
        )
        self._rest = [
            Dense(source, folder) if kind == "Dense" else Normalize()
            for kind, folder in zip(kinds[2:], folders[2:], strict=True)
        ]
        self._settings = optional(source, "config_sentence_transformers.json")
        self.prompts: dict[str, str] = dict(self._settings.get("prompts") or {})
        inner = source.within(folders[0] if folders else "")
        self._encoder_settings = optional(inner, "sentence_bert_config.json")
        for name, usual in _USUAL.items():
            if (value := self._encoder_settings.get(name)) and value != usual:
                raise ValueError(
                    f"sentence_bert_config.json has {name} = {value!r}, which is not supported."
                )
        return given

    def _usual_length(self) -> Any:
        return self._encoder_settings.get("max_seq_length") or super()._usual_length()

    def _module(self) -> nnx.Module:
        self._width = self.model.config.hidden_size * len(self._pooling.modes)
        for dense in (module for module in self._rest if isinstance(module, Dense)):
            if dense.kernel.shape[0] != self._width:
                raise ValueError(
                    f"A Dense module takes {dense.kernel.shape[0]} inputs, but gets {self._width}."
                )
            self._width = dense.kernel.shape[1]
        return SentenceModel(self.model, self._pooling, self._rest)
