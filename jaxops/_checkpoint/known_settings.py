"""Each setting in a checkpoint's files is followed, known to change nothing, or refused by name."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxops._checkpoint.source import parse_json
from jaxops._checkpoint.text_files import ENCODER_SETTINGS
from jaxops._checkpoint.warning import warn


def check_settings(
    file_name: str,
    fields: Mapping[str, Any],
    *,
    followed: Collection[str] = (),
    harmless: Collection[str] = (),
    fixed: Mapping[str, Collection[Any]] | None = None,
) -> None:
    """`fixed` gives the values with which a key changes nothing. A key of no kind warns."""
    fixed = fixed or {}
    for key, allowed in fixed.items():
        if key in fields and not any(fields[key] == value for value in allowed):
            raise ValueError(f"{file_name} has {key} = {fields[key]!r}, which is not supported.")
    if unknown := sorted(fields.keys() - {*followed, *harmless, *fixed}):
        warn(
            f"{file_name} has settings that jaxops does not know, and so cannot follow: "
            f"{', '.join(unknown)}."
        )


def settings_in(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The fields of a JSON file that need not be there."""
    return parse_json(name, files.get(name, b"{}"), dict)


def encoder_settings(files: Mapping[str, bytes]) -> tuple[str, dict[str, Any]]:
    """The file in which sentence-transformers finds its encoder's settings, and those."""
    name = next((n for n in ENCODER_SETTINGS if settings_in(files, n)), ENCODER_SETTINGS[0])
    return name, settings_in(files, name)
