"""Cohere's routes."""

import uuid
from typing import Any

from jaxops.serve._call import Call, Route
from jaxops.serve._fields import COUNT, TEXT, Field, Json, Shape, either, list_of
from jaxops.serve._tei import ranked

_WITH_TEXT = Shape(
    "an object with a text",
    {"type": "object", "properties": {"text": TEXT.schema}, "required": ["text"]},
    lambda value: type(value) is dict and TEXT.accepts(value.get("text")),
)
_DOCUMENTS = list_of(either(TEXT, _WITH_TEXT), 'a list of strings or of objects with a "text"')


async def _rerank(call: Call, values: Json) -> Any:
    texts = [each if type(each) is str else each["text"] for each in values["documents"]]
    order, logits = await ranked(call, values["query"], texts, {})
    count = min(values["top_n"] or len(texts), len(texts))
    scores = call.model.task.activation(logits[:count])
    return {
        "id": str(uuid.uuid4()),
        "model": call.model.name,
        "usage": {"total_tokens": sum(call.token_counts)},
        "results": [
            {"index": index, "relevance_score": score, "document": {"text": texts[index]}}
            for index, score in zip(order[:count], scores, strict=True)
        ],
    }


RERANK = Route(
    "Cohere's reranking",
    ["reranker"],
    {
        "query": Field(TEXT, "What the documents should answer."),
        "documents": Field(_DOCUMENTS, "The texts to rank."),
        "top_n": Field(COUNT, "How many of the best to return. Null: all.", None),
    },
    _rerank,
    {"query": "weather", "documents": ["Hello", "It rained."]},
)
ROUTES = dict.fromkeys(("/v1/rerank", "/v2/rerank"), RERANK)
