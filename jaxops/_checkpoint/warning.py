"""Warnings that point at the user's own line."""

import inspect
import warnings


def warn(message: str | Warning, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("jaxops.", "dataclasses")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
