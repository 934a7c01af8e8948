"""OpenAI's routes."""

import base64
from collections.abc import Sequence
from typing import Any

from jaxops.serve._call import Call, Route
from jaxops.serve._errors import Refusal
from jaxops.serve._fields import (
    DIMENSIONS,
    INPUT,
    TEXT,
    TEXTS,
    Field,
    Json,
    as_list,
    either,
    one_of,
)
from jaxops.serve._models import Model
from jaxops.serve._tei import kept_dimensions


def error_body(refusal: Refusal) -> Json:
    return {"error": {"message": refusal.message, "type": refusal.kind}}


def model_list(models: Sequence[Model]) -> Json:
    return {"object": "list", "data": [*map(_described, models)]}


def model_named(models: Sequence[Model], name: str) -> Json:
    if found := [model for model in models if model.name == name]:
        return _described(found[0])
    raise Refusal(404, f"The server has {[model.name for model in models]}, and no other model.")


def _described(model: Model) -> Json:
    return {"id": model.name, "object": "model", "created": 0, "owned_by": "jaxops"}


async def _embeddings(call: Call, values: Json) -> Any:
    if list in map(type, texts := as_list(values["input"])):
        raise Refusal(
            422,
            "input holds ids, which clients make with OpenAI's tokenizer and not this model's. "
            "Send strings. In LangChain, pass check_embedding_ctx_length=False.",
        )
    options = {
        **call.model.prompt(None),
        "truncate_dim": kept_dimensions(call, values["dimensions"]),
        "normalize_embeddings": True,
    }
    vectors = await call.run(texts, options)
    if values["encoding_format"] == "base64":
        vectors = (base64.b64encode(vector).decode() for vector in vectors)
    tokens = sum(call.token_counts)
    return {
        "object": "list",
        "data": (
            {"object": "embedding", "embedding": x, "index": i} for i, x in enumerate(vectors)
        ),
        "model": call.model.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


# Ids pass this check, so that their error can say what to do.
_TEXTS = either(TEXT, TEXTS)._replace(accepts=INPUT.accepts)
_EMBEDDINGS = Route(
    "OpenAI's embeddings, always normalised",
    ["embedder"],
    {
        "input": Field(_TEXTS, "One text or several."),
        "encoding_format": Field(one_of("float", "base64"), "base64 is of float32.", "float"),
        "dimensions": DIMENSIONS,
    },
    _embeddings,
    {"input": "Ada went to Paris."},
)
ROUTES = dict.fromkeys(("/v1/embeddings", "/embeddings"), _EMBEDDINGS)
