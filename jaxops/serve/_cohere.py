"""Cohere's routes."""

import functools
import uuid
from typing import Any

from jaxops.serve._call import Call, Route
from jaxops.serve._fields import COUNT, TEXT, Field, Json, Shape, either, list_of, one_of
from jaxops.serve._models import RANKERS, Model
from jaxops.serve._tei import CUT, INSTRUCTION, ranked

_WITH_TEXT = Shape(
    "an object with a text",
    {"type": "object", "properties": {"text": TEXT.schema}, "required": ["text"]},
    lambda value: type(value) is dict and TEXT.accepts(value.get("text")),
)
_DOCUMENTS = list_of(either(TEXT, _WITH_TEXT), 'a list of strings or of objects with a "text"')


async def _beginnings(model: Model, texts: list[str], tokens: int | None) -> list[str]:
    """Each text, up to the end of that many tokens."""
    if tokens is None or tokens >= model.task.max_length or not texts:
        return texts
    locate = functools.partial(model.task.tokenizer.located, texts, tokens + 1)
    _, offsets = await model.batcher.compute(sum(map(len, texts)), locate)
    pairs = zip(texts, offsets, strict=True)
    return [text[: spans[tokens - 1, 1]] if len(spans) > tokens else text for text, spans in pairs]


async def _rerank(call: Call, values: Json) -> Any:
    texts = [each if type(each) is str else each["text"] for each in values["documents"]]
    read = await _beginnings(call.model, texts, values["max_tokens_per_doc"])
    order, logits = await ranked(call, read, values)
    count = min(values["top_n"] or len(texts), len(texts))
    scores = call.model.scores(logits[:count])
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
    RANKERS,
    {
        "query": Field(TEXT, "What the documents should answer."),
        "documents": Field(_DOCUMENTS, "The texts to rank."),
        "top_n": Field(COUNT, "How many of the best to return. Null: all.", None),
        "max_tokens_per_doc": Field(COUNT, "How many of each document's tokens to read.", None),
        "rank_fields": Field(list_of(one_of("text"), '["text"]'), "Only the text counts.", None),
        **INSTRUCTION,
        **CUT,
    },
    _rerank,
    {"query": "weather", "documents": ["Hello", "It rained."]},
)
ROUTES = dict.fromkeys(("/v1/rerank", "/v2/rerank"), RERANK)
