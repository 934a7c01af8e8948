"""The routes of text-embeddings-inference, and our `/tag`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxops.serve._call import PER_TOKEN, Call, Route
from jaxops.serve._errors import Refusal
from jaxops.serve._fields import (
    COUNT,
    DIMENSIONS,
    FLAG,
    IDS,
    INPUT,
    TEXT,
    TEXTS,
    Field,
    Json,
    Shape,
    as_list,
    either,
    list_of,
    one_of,
)
from jaxops.serve._models import KINDS, MULTI_VECTOR, RANKERS, SPARSE

_SIDE = Shape(
    "left or right",
    {"enum": ["left", "right", "Left", "Right"]},
    lambda value: type(value) is str and value.lower() in ("left", "right"),
)
_TEXT_OR_PAIR = Shape(
    "a list of one text or of a pair",
    TEXTS.schema | {"minItems": 1, "maxItems": 2},
    lambda value: TEXTS.accepts(value) and 1 <= len(value) <= 2,
)
CUT = {
    "truncate": Field(FLAG, "Whether a long text is cut or refused. Null: --auto-truncate.", None),
    "truncation_direction": Field(_SIDE, "The end at which a long text is cut.", None),
}
_PROMPT = {"prompt_name": Field(TEXT, "Which of the model's prompts goes before each text.", None)}
INSTRUCTION = {
    "instruction": Field(TEXT, "The reranker's prompt. Null: the model's default.", None),
    "prompt_name": Field(TEXT, "Picks one of the reranker's own prompts instead.", None),
}
_RAW = {"raw_scores": Field(FLAG, "Whether scores are logits.", False)}
_EMBEDDED = {"inputs": Field(INPUT, "Ids are used as they are, with no prompt."), **CUT, **_PROMPT}
_STRINGS = {"inputs": Field(either(TEXT, TEXTS), "One text or several.")}
_EXAMPLE = {"inputs": "Ada went to Paris."}


def cutting(values: Json) -> Json:
    side = values["truncation_direction"]
    return {"truncate": values["truncate"], "side": side and side.lower()}


def _embedding_options(call: Call, values: Json, items: list[Any]) -> Json:
    if values["prompt_name"] is not None and list in map(type, items):
        raise Refusal(422, "Ids are used as they are, so they take no prompt_name.")
    return cutting(values) | call.model.prompt(values["prompt_name"])


def kept_dimensions(call: Call, dimensions: int | None) -> int | None:
    if dimensions and dimensions > (width := call.model.task.dimension):
        raise Refusal(422, f"dimensions is {dimensions}, but this model's vectors have {width}.")
    return dimensions


async def ranked(call: Call, texts: list[str], values: Json) -> tuple[Any, Any]:
    """The texts' indices and logits, best first. An activation could round two scores to one."""
    query, options = values["query"], cutting(values)
    prompts = {"prompt": values["instruction"], "prompt_name": values["prompt_name"]}
    if call.model.kind == MULTI_VECTOR:
        if any(prompts.values()):
            raise Refusal(422, f"A {MULTI_VECTOR} ranks with no instruction or prompt_name.")
        logits = await _late_interaction(call, query, texts, options)
    else:
        pairs = [(query, text) for text in texts]
        logits = await call.run(pairs, options | prompts | {"raw_scores": True})
    order = np.argsort(-logits, kind="stable")
    return order.tolist(), logits[order]


async def _late_interaction(call: Call, query: str, texts: list[str], options: Json) -> Any:
    try:
        asked = await call.run([query], options | call.model.prompt("query"))
    except Refusal as refusal:
        message = refusal.message.replace("The input at index 0", "The query")
        raise Refusal(refusal.status, message) from None
    documents = await call.run(texts, options | call.model.prompt("document"))
    # Never on the loop, since it waits for a device that others may keep busy.
    return await call.model.batcher.in_thread(
        lambda: call.model.task.similarity(asked, documents)[0], is_small=not call.is_large
    )


async def _embed(call: Call, values: Json) -> Any:
    options = _embedding_options(call, values, items := as_list(values["inputs"]))
    options["truncate_dim"] = kept_dimensions(call, values["dimensions"])
    options |= {"normalize_embeddings": True} if values["normalize"] else {"output": "unnormalized"}
    return await call.run(items, options)


async def _embed_all(call: Call, values: Json) -> Any:
    options = _embedding_options(call, values, items := as_list(values["inputs"]))
    return await call.run(items, options | {"output": "tokens"}, PER_TOKEN)


async def _embed_sparse(call: Call, values: Json) -> Any:
    options = _embedding_options(call, values, items := as_list(values["inputs"]))
    pairs = (
        zip(x["index"].tolist(), x["value"], strict=True) for x in await call.run(items, options)
    )
    # A tuple is written whole, where a list would be streamed an entry at a time.
    return (tuple({"index": index, "value": value} for index, value in each) for each in pairs)


async def _similarity(call: Call, values: Json) -> Any:
    source, others = values["inputs"]["source_sentence"], values["inputs"]["sentences"]
    options = _embedding_options(call, values["parameters"], []) | {"normalize_embeddings": True}
    vectors = await call.run(others and [source, *others], options)
    return vectors[1:] @ vectors[0]


async def _rerank(call: Call, values: Json) -> Any:
    order, logits = await ranked(call, values["texts"], values)
    scores = logits if values["raw_scores"] else call.model.scores(logits)
    texts = values["texts"] if values["return_text"] else None
    return [
        {"index": index, "score": score} | ({"text": texts[index]} if texts else {})
        for index, score in zip(order, scores, strict=True)
    ]


async def _predict(call: Call, values: Json) -> Any:
    given = as_list(values["inputs"])
    is_batch = not given or type(given[0]) is list
    items = [tuple(each) if each[1:] else each[0] for each in (given if is_batch else [given])]
    is_raw = values["raw_scores"] or call.model.is_regression
    answers = await call.run(items, cutting(values) | {"raw_scores": is_raw})
    if call.model.kind == "reranker":
        (label,) = call.model.labels
        answers = [{label: score} for score in answers]
    lists = ([{"label": label, "score": x} for label, x in each.items()] for each in answers)
    return lists if is_batch else next(lists)


async def _predict_for_the_hub(call: Call, values: Json) -> Any:
    given = values["parameters"]
    if given["function_to_apply"]:
        values["raw_scores"] = True
    return [(await _predict(call, values))[: given["top_k"]]]


async def _tag(call: Call, values: Json) -> Any:
    # A long text is read in windows, so there is no reason to refuse it.
    return await call.run(as_list(values["inputs"]), {"truncate": True})


async def _tag_for_the_hub(call: Call, values: Json) -> Any:
    entities = await _tag(call, values)
    return entities[0] if type(values["inputs"]) is str else entities


async def _tokenize(call: Call, values: Json) -> Any:
    prompt = call.model.prompt(values["prompt_name"])["prompt"]
    library = call.model.task.tokenizer.library
    call.admit(texts := as_list(values["inputs"]), PER_TOKEN)
    texts, specials = [prompt + text for text in texts], values["add_special_tokens"]
    encodings = await call.compute(lambda: library.encode_batch(texts, add_special_tokens=specials))
    call.token_counts += map(len, encodings)
    return (_tokens(library, *each) for each in zip(texts, encodings, strict=True))


def _tokens(library: Any, text: str, encoding: Any) -> Iterator[Json]:
    data = np.frombuffer(text.encode() + b"\0", np.uint8)
    # Where each character starts: at any byte that continues none.
    places = np.flatnonzero(data & 0xC0 != 0x80).tolist()
    tokens = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
    for index, (token, is_special) in enumerate(tokens):
        start, stop = (0, 0) if is_special else encoding.token_to_chars(index)
        yield {
            "id": token,
            "text": library.id_to_token(token) if is_special else text[start:stop],
            "special": bool(is_special),
            "start": None if is_special else places[start],
            "stop": None if is_special else places[stop],
        }


async def _decode(call: Call, values: Json) -> Any:
    library, skips = call.model.task.tokenizer.library, values["skip_special_tokens"]
    call.admit(lists := as_list(values["ids"]), PER_TOKEN)

    def decode() -> list[str]:
        for token in set().union(*lists):
            if not 0 <= token < 2**32 or library.id_to_token(token) is None:
                raise Refusal(422, f"The id {token} is not in the vocabulary.")
        return library.decode_batch(lists, skip_special_tokens=skips)

    return await call.compute(decode)


_COMPARED = {
    "source_sentence": Field(TEXT, "The text that the others are compared with."),
    "sentences": Field(TEXTS, "The others."),
}
_PREDICTED = either(TEXT, _TEXT_OR_PAIR, list_of(_TEXT_OR_PAIR, "a list of such lists"))

ROUTES = {
    "/embed": Route(
        "A list of vectors, one for each input",
        ["embedder"],
        _EMBEDDED
        | {
            "normalize": Field(FLAG, "Whether each vector is scaled to a length of 1.", True),
            "dimensions": DIMENSIONS,
        },
        _embed,
        _EXAMPLE,
    ),
    "/embed_all": Route(
        "For each input, the vectors of its tokens",
        ["embedder", MULTI_VECTOR],
        _EMBEDDED,
        _embed_all,
        _EXAMPLE,
    ),
    "/embed_sparse": Route(
        "For each input, {index, value} for each entry that is not zero",
        [SPARSE],
        _EMBEDDED,
        _embed_sparse,
        _EXAMPLE,
    ),
    "/similarity": Route(
        "The cosine of one text with each of several",
        ["embedder"],
        {
            "inputs": Field(_COMPARED, "The texts."),
            "parameters": Field(CUT | _PROMPT, "As for /embed.", {}),
        },
        _similarity,
        {"inputs": {"source_sentence": "It rained.", "sentences": ["It was wet.", "Hello"]}},
    ),
    "/rerank": Route(
        "A list of {index, score}, best first. With documents for texts, it is /v1/rerank",
        RANKERS,
        {
            "query": Field(TEXT, "What the texts should answer."),
            "texts": Field(TEXTS, "The texts to rank."),
            "return_text": Field(FLAG, "Whether each result has its text.", False),
            **INSTRUCTION,
            **CUT,
            **_RAW,
        },
        _rerank,
        {"query": "weather", "texts": ["Hello", "It rained."]},
    ),
    "/predict": Route(
        "{label, score} for all labels, best first. A batch gets a list of such lists",
        ["classifier", "reranker"],
        {"inputs": Field(_PREDICTED, '["a", "b"] is a pair, and [["a"], ["b"]] a batch.')}
        | CUT
        | _RAW,
        _predict,
        _EXAMPLE,
    ),
    "/tag": Route(
        "For each text, a list of {entity_group, score, word, start, end}",
        ["tagger"],
        _STRINGS,
        _tag,
        _EXAMPLE,
    ),
    "/tokenize": Route(
        "For each text, a list of {id, text, special, start, stop}. Offsets count UTF-8 bytes",
        [*KINDS.values()],
        _STRINGS
        | _PROMPT
        | {"add_special_tokens": Field(FLAG, "Whether to add those that the model sees.", True)},
        _tokenize,
        _EXAMPLE,
    ),
    "/decode": Route(
        "A list of strings, one for each list of ids",
        [*KINDS.values()],
        {
            "ids": Field(either(IDS, list_of(IDS, "a list of those")), "The tokens."),
            "skip_special_tokens": Field(FLAG, "Whether those are left out.", True),
        },
        _decode,
        {"ids": [5, 6]},
    ),
}
OWN_PATHS = {
    "embedder": "/embed",
    SPARSE: "/embed_sparse",
    MULTI_VECTOR: "/embed_all",
    "reranker": "/rerank",
    "classifier": "/predict",
    "tagger": "/tag",
}
# Hugging Face's client expects one text's entities with no list around them.
_HUB_TAG = Route("", ["tagger"], _STRINGS, _tag_for_the_hub, _EXAMPLE)
# But it expects a list around one text's labels. Unlike TEI's clients, it always sends parameters.
_HUB_PARAMETERS = {
    "top_k": Field(COUNT, "How many of the best labels to return. Null: all.", None),
    "function_to_apply": Field(one_of("none"), "none gives logits. Null: the model's own.", None),
}
_HUB_PREDICT = Route(
    "",
    ["classifier", "reranker"],
    {"inputs": Field(TEXT, "One text."), "parameters": Field(_HUB_PARAMETERS, ""), **CUT, **_RAW},
    _predict_for_the_hub,
    _EXAMPLE,
)


def root_route(kind: str, body: Any) -> Route:
    """What `/` stands for. Hugging Face's `InferenceClient` posts every task there."""
    inputs = body.get("inputs") if type(body) is dict else None
    if kind == "embedder" and type(inputs) is dict:
        return ROUTES["/similarity"]
    if kind == "classifier" and type(inputs) is str and "parameters" in body:
        return _HUB_PREDICT
    return _HUB_TAG if kind == "tagger" else ROUTES[OWN_PATHS[kind]]
