"""A progress bar that costs nothing when it is not shown."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from tqdm.auto import tqdm  # type: ignore[import-untyped]

Count = Callable[[int], Any]


def progress_bar(texts: int | None, *, is_shown: bool) -> AbstractContextManager[Count]:
    """Gives the function that counts more texts as done."""
    return _shown(texts) if is_shown else contextlib.nullcontext(int)


@contextlib.contextmanager
def _shown(texts: int | None) -> Iterator[Count]:
    with tqdm(total=texts, unit="text") as bar:
        yield bar.update
