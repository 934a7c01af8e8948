"""Which of a text's tokens keep their vectors. The host applies it, since it changes lengths."""

from typing import Any

import jax
import numpy as np

from jaxops.text.modules.module import TOKENS, Context, Folder, Module


class MultiVectorMask(Module):
    takes = gives = TOKENS
    package = "multi_vector_encoder.modules"

    def __init__(self, folder: Folder, width: int) -> None:
        super().__init__(folder, width)
        fields = folder.config(followed=("skiplist_words", "skiplist_tasks", "keep_only_token_ids"))
        tasks = fields.get("skiplist_tasks")
        tasks = ["document"] if tasks is None else tasks
        self.skipped_words = tuple(fields.get("skiplist_words") or ())
        self.skipping_tasks = (tasks,) if isinstance(tasks, str) else tuple(tasks)
        self.only_ids = tuple(fields.get("keep_only_token_ids") or ())

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return x

    def keeps(self, ids: np.ndarray, task: str, library: Any) -> np.ndarray:
        """For each id. A word that the `tokenizers` `library` lacks skips nothing."""
        words = self.skipped_words if task in self.skipping_tasks else ()
        is_kept = ~np.isin(ids, [x for x in map(library.token_to_id, words) if x is not None])
        if self.only_ids and task != "query":
            is_kept &= np.isin(ids, self.only_ids)
        return is_kept

    def config(self) -> dict[str, Any]:
        return {
            "skiplist_words": self.skipped_words,
            "skiplist_tasks": self.skipping_tasks,
            "keep_only_token_ids": self.only_ids or None,
        }
