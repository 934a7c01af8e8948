"""The fields of request bodies. One table both checks a body and describes it for OpenAPI."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxops.serve._errors import Refusal, too_many

Json = dict[str, Any]
_REQUIRED: Any = object()


class Shape(NamedTuple):
    """What a value may be: in words, as JSON Schema, and as a test."""

    words: str
    schema: Json
    accepts: Callable[[Any], bool]


class Field(NamedTuple):
    """With a mapping as its `shape` it is an object of more fields. Null means `default`."""

    shape: "Shape | Mapping[str, Field]"
    meaning: str
    default: Any = _REQUIRED


def list_of(shape: Shape, words: str) -> Shape:
    def accepts(value: Any) -> bool:
        return type(value) is list and all(map(shape.accepts, value))

    return Shape(words, {"type": "array", "items": shape.schema}, accepts)


def either(*shapes: Shape) -> Shape:
    def accepts(value: Any) -> bool:
        return any(shape.accepts(value) for shape in shapes)

    words = " or ".join(shape.words for shape in shapes)
    return Shape(words, {"anyOf": [shape.schema for shape in shapes]}, accepts)


def one_of(*choices: str) -> Shape:
    return Shape(" or ".join(choices), {"enum": choices}, lambda value: value in choices)


TEXT = Shape("a string", {"type": "string"}, lambda value: type(value) is str)
TEXTS = list_of(TEXT, "a list of strings")
FLAG = Shape("true or false", {"type": "boolean"}, lambda value: type(value) is bool)
COUNT = Shape(
    "a whole number above 0",
    {"type": "integer", "minimum": 1},
    lambda value: type(value) is int and value > 0,
)
IDS = Shape(
    "a list of ids",
    {"type": "array", "items": {"type": "integer", "minimum": 0}},
    lambda value: type(value) is list and {*map(type, value)} <= {int},
)
INPUT = either(TEXT, IDS, list_of(either(TEXT, IDS), "a list of either"))

DIMENSIONS = Field(COUNT, "How many of each vector's first entries to keep.", None)
MODEL = {"model": Field(TEXT, "Which model answers, where several fit the route.", None)}


def read(fields: Mapping[str, Field], given: Any, most_inputs: int, prefix: str = "") -> Json:
    """Every field's value or default. Other keys are ignored."""
    if type(given) is not dict:
        subject = prefix.removesuffix(".") or "The body"
        raise Refusal(422, f"{subject} must be a JSON object, but is {reprlib.repr(given)}.")
    values = {}
    for name, (shape, _, default) in fields.items():
        if (value := given.get(name)) is None:
            if (value := default) is _REQUIRED:
                raise Refusal(422, f"{prefix}{name} is missing.")
        elif type(value) is list and len(value) > max(most_inputs, 2) and type(value[0]) is not int:
            # Before each is checked, which would stall the loop. Two may be a pair, and ids a text.
            raise too_many(len(value), most_inputs)
        elif type(shape) is Shape and not shape.accepts(value):
            raise Refusal(422, f"{prefix}{name} must be {shape.words}, not {reprlib.repr(value)}.")
        if not isinstance(shape, Shape):
            value = read(shape, value, most_inputs, f"{prefix}{name}.")
        values[name] = value
    return values


def as_list(value: Any) -> list[Any]:
    """One text, or one list of ids, is a list of one."""
    return [value] if type(value) is str or (value and type(value[0]) is int) else value


def schema_of(fields: Mapping[str, Field]) -> Json:
    properties = {}
    for name, (shape, meaning, default) in fields.items():
        own = shape.schema if isinstance(shape, Shape) else schema_of(shape)
        if default is not _REQUIRED:
            own = {"anyOf": [own, {"type": "null"}], "default": default}
        properties[name] = own | {"description": meaning}
    required = [name for name, field in fields.items() if field.default is _REQUIRED]
    return {"type": "object", "properties": properties, "required": required}
