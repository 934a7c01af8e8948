"""Keeps a config's three statements of its labels in agreement."""

from typing import Any

DEFAULT_LABEL_COUNT = 2
_MAX_LABEL_COUNT = 2**20


def with_labels(inherited: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """Both sets of fields, with `num_labels` spelt out as `id2label`, as transformers saves it."""
    stated = dict(stated)
    count = stated.pop("num_labels", None)
    names = stated.get("id2label") or {}
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise ValueError(f"id2label must map indices to names, from 0 on, but got {names!r}.")
    if count is not None:
        _check_count(count, names)
        if not names and count != len(inherited.get("id2label") or ()):
            names = stated["id2label"] = {str(index): f"LABEL_{index}" for index in range(count)}
    if names and not stated.get("label2id"):
        stated["label2id"] = {str(name): int(index) for index, name in names.items()}
    return inherited | stated


def _check_count(count: Any, names: dict[str, Any]) -> None:
    if type(count) is not int or not 1 <= count <= _MAX_LABEL_COUNT:
        raise ValueError(
            f"num_labels must be an integer from 1 to {_MAX_LABEL_COUNT}, but got {count!r}."
        )
    if names and len(names) != count:
        raise ValueError(
            f"num_labels is {count}, but id2label names {len(names)} labels. Pass one of the two."
        )
