"""Keeps a config's statements of its labels in agreement."""

from collections.abc import Mapping
from typing import Any

DEFAULT_LABEL_COUNT = 2
_MAX_LABEL_COUNT = 2**20

LABEL_FIELDS = ("num_labels", "id2label", "label2id")
# These say how to read a head's logits, so they go when the head does.
OF_THE_HEAD = (
    "problem_type",
    "_num_labels",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)


def stated_count(fields: Mapping[str, Any]) -> Any:
    """How many labels the fields speak of, or None. They have not been checked yet."""
    if fields.get("num_labels") is not None:
        return fields["num_labels"]
    names = fields.get("id2label") or fields.get("label2id")
    return len(names) if isinstance(names, Mapping) and names else None


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """`old | new`, less whatever followed from labels that `new` replaces."""
    dropped: tuple[str, ...] = ()
    if (count := stated_count(new)) not in (None, stated_count(old) or DEFAULT_LABEL_COUNT):
        dropped = LABEL_FIELDS + OF_THE_HEAD
    elif count is not None and (new.get("id2label") or new.get("label2id")):
        dropped = LABEL_FIELDS
    return {name: value for name, value in old.items() if name not in dropped} | dict(new)


def spelt_out(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with their labels as `id2label` and its inverse, as transformers saves them."""
    count, names = fields.get("num_labels"), fields.get("id2label")
    if not names and fields.get("label2id"):
        names = _inverse(fields["label2id"])
    if names and not (isinstance(names, dict) and _count_from_zero(names)):
        raise ValueError(
            f"id2label must map indices to names, from 0 on, but got {names!r}. "
            "from_pretrained takes another as id2label=."
        )
    if count is not None:
        _check_count(count, names)
        names = names or {str(index): f"LABEL_{index}" for index in range(count)}
    others = {name: value for name, value in fields.items() if name not in LABEL_FIELDS}
    if not names:
        return others
    return others | {"id2label": names, "label2id": {str(n): int(i) for i, n in names.items()}}


def _count_from_zero(names: dict[str, Any]) -> bool:
    return set(names) == set(map(str, range(len(names))))


def _inverse(indices: Any) -> dict[str, Any]:
    names = {str(i): name for name, i in indices.items()} if isinstance(indices, dict) else {}
    if not names or len(names) != len(indices) or not _count_from_zero(names):
        raise ValueError(f"label2id must map names to indices, from 0 on, but got {indices!r}.")
    return names


def _check_count(count: Any, names: dict[str, Any] | None) -> None:
    if type(count) is not int or not 1 <= count <= _MAX_LABEL_COUNT:
        raise ValueError(
            f"num_labels must be an integer from 1 to {_MAX_LABEL_COUNT}, but got {count!r}."
        )
    if names and len(names) != count:
        raise ValueError(
            f"num_labels is {count}, but id2label names {len(names)} labels. Pass one of the two."
        )
