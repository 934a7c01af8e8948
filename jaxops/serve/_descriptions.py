"""What the server says of itself: `/info` and the OpenAPI document."""

import re
from collections.abc import Mapping

from jaxops._version import __version__
from jaxops.serve._call import Route
from jaxops.serve._errors import STATUSES
from jaxops.serve._fields import Json, schema_of
from jaxops.serve._models import EMBEDDERS, Model
from jaxops.serve._settings import Settings

_MEDIA = "application/json"


def info(model: Model, settings: Settings) -> Json:
    task = model.task
    if model.kind in EMBEDDERS:
        model_type: Json = {
            "embedding": {"pooling": task.pooling.replace("lasttoken", "last_token")}
        }
    else:
        names = {str(index): label for index, label in enumerate(model.labels)}
        numbers = {label: index for index, label in enumerate(model.labels)}
        model_type = {model.kind: {"id2label": names, "label2id": numbers}}
    return {
        "model_id": model.source,
        "model_sha": task.origin[1],
        "model_dtype": task.dtype.name,
        "served_model_name": model.name,
        "model_type": model_type,
        "max_concurrent_requests": settings.max_concurrent_requests,
        "max_input_length": task.max_length,
        "max_batch_tokens": task.engine.most_tokens,
        "max_client_batch_size": settings.max_client_batch_size,
        "auto_truncate": settings.auto_truncate,
        "version": __version__,
    }


def openapi(routes: Mapping[str, Route], pages: Mapping[str, str], has_key: bool) -> Json:
    """`pages` has the summary of each GET route."""
    errors = {str(status): {"description": when} for status, (_, when) in STATUSES.items()}
    paths: dict[str, Json] = {
        path: {"get": {"summary": summary, "responses": {"200": {"description": summary}}}}
        for path, summary in pages.items()
    }
    for path, methods in paths.items():
        methods["get"]["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall("{(.*?)}", path)
        ]
    for path, route in routes.items():
        body = {"schema": schema_of(route.fields), "example": route.example}
        paths.setdefault(path, {})["post"] = {
            "summary": route.summary,
            "requestBody": {"required": True, "content": {_MEDIA: body}},
            "responses": {"200": {"description": route.summary, "content": {_MEDIA: {}}}} | errors,
            "security": [{"key": []}] * has_key,
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxops serve", "version": __version__},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
