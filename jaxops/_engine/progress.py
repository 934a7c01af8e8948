"""A progress bar that costs nothing when it is not shown."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm  # type: ignore[import-untyped]


@contextlib.contextmanager
def progress_bar(texts: int | None, *, is_shown: bool) -> Iterator[Callable[[int], Any]]:
    """Gives the function that counts more texts as done."""
    if not is_shown:
        yield int
        return
    with tqdm(total=texts, unit="text") as bar:
        yield bar.update
