"""JAX's threads do not survive a fork, so a child that used a device would wait for ever."""

import os

_user: int | None = None


def check() -> None:
    """Notes that this process uses JAX, and raises if it was forked from one that did."""
    global _user
    _user = _user or os.getpid()
    if is_forked():
        raise RuntimeError(
            "This process was forked from one that had loaded a model, and JAX cannot run in it. "
            'Start workers with multiprocessing.get_context("spawn"), or use threads, which share '
            "one model and its batches."
        )


def is_forked() -> bool:
    return _user not in (None, os.getpid())
