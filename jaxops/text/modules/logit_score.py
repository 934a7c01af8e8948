"""A causal reranker's score: the logit of one next token, such as "yes", less that of another."""

from typing import Any

import jax

from jaxops.text.modules.module import NEXT_LOGITS, SCORES, Context, Folder, Module

_TRUE, _FALSE = "true_token_id", "false_token_id"


class LogitScore(Module):
    """It takes the logits of its `token_ids` alone, which the model must be told to select."""

    takes, gives, package = NEXT_LOGITS, SCORES, "cross_encoder.modules"

    def __init__(self, folder: Folder, width: int) -> None:
        fields = folder.config(followed=(_TRUE, _FALSE), fixed={"module_input_name": [NEXT_LOGITS]})
        true, false = fields.get(_TRUE), fields.get(_FALSE)
        self.width, self.token_ids = 1, (true,) if false is None else (true, false)
        if not all(type(index) is int and 0 <= index < width for index in self.token_ids):
            raise ValueError(
                f"LogitScore's {_TRUE} and {_FALSE} must be ids below {width}, but are {true!r} "
                f"and {false!r}."
            )

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return x[..., :1] - x[..., 1:] if self.token_ids[1:] else x

    def config(self) -> dict[str, Any]:
        return dict(zip((_TRUE, _FALSE), self.token_ids, strict=False))
