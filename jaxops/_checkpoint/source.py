"""Finds a checkpoint's files, in a folder or in one commit of a repository on the Hub."""

import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)

from jaxops._checkpoint.warning import warn

CONFIG = "config.json"
SOURCE_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


class Source:
    """`hub_options` are `hf_hub_download`'s: `token`, `cache_dir` and `local_files_only`."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str | None = None,
        **hub_options: Any,
    ) -> None:
        self.name, self.hub_options = name, hub_options
        self.revision, self._subfolder = revision, subfolder or ""
        self._folder = Path(name).expanduser()
        self._is_local = self._folder.is_dir()
        self._last_error: BaseException | None = None
        # Why the Hub is no longer asked, if that was not the caller's wish.
        self._outage: BaseException | None = None
        if not self._is_local and (not isinstance(name, str) or name.startswith(("/", ".", "~"))):
            raise FileNotFoundError(f"{name} is not a folder. Name the one with {CONFIG} in it.")

    @property
    def origin(self) -> tuple[str | None, str | None]:
        """A name and a revision that lead here from anywhere, if there are such."""
        if self._is_local:
            return str((self._folder / self._subfolder).resolve()), None
        return (None, None) if self._subfolder else (str(self.name), self.revision)

    def within(self, folder: str) -> "Source":
        """A subfolder, at the same commit."""
        inner = Path(self._subfolder, folder).as_posix()
        return Source(self.name, self.revision, inner, **self.hub_options) if folder else self

    def find(self, *names: str) -> Path:
        """The first of these files that there is."""
        if file := next(filter(None, map(self._get, names)), None):
            return file
        if self._is_local:
            raise FileNotFoundError(
                f"{self._folder / self._subfolder} has no {' or '.join(names)}."
            )
        raise FileNotFoundError(
            f"{self.name!r} is not a folder, and neither the Hugging Face Hub nor its cache gave "
            f"{' or '.join(names)} for it. {self._outage or self._last_error}"
        ) from self._last_error

    def get(self, name: str) -> Path | None:
        """A file that need not be there."""
        file = self._get(name)
        # Without a config the name is probably mistyped, and an error follows.
        if not file and self._outage and not self._is_known(name) and self._get(CONFIG):
            warn(
                f"The Hub did not say whether {self.name} has files that are not in the cache, so "
                f"the model may lack some of its tokenizer's or its pooling's. {self._outage}"
            )
        return file

    def _is_known(self, name: str) -> bool:
        """Whether the cache has the file, or a note that there is none."""
        path, cache = Path(self._subfolder, name).as_posix(), self.hub_options.get("cache_dir")
        return try_to_load_from_cache(str(self.name), path, cache, self.revision) is not None

    def _get(self, name: str) -> Path | None:
        if not self._is_local:
            return self._download(name)
        file = self._folder / self._subfolder / name
        if file.is_symlink() and not file.exists():
            raise FileNotFoundError(f"{file} links to {file.readlink()}, which does not exist.")
        return file if file.exists() else None

    def _download(self, name: str) -> Path | None:
        path = Path(self._subfolder, name)
        try:
            file = Path(
                hf_hub_download(
                    str(self.name), path.as_posix(), revision=self.revision, **self.hub_options
                )
            )
        except EntryNotFoundError as error:
            self._last_error = error.__cause__ or error
            is_offline = self.hub_options.get("local_files_only") or constants.HF_HUB_OFFLINE
            if not is_offline and not _says_absent(error):
                self._outage = self._last_error
                # So as not to wait for the Hub at each file.
                self.hub_options = self.hub_options | {"local_files_only": True}
            return None
        except HFValidationError as error:
            raise FileNotFoundError(
                f"{self.name!r} is not a folder, nor a name that a repository could have."
            ) from error
        except HfHubHTTPError as error:
            # The Hub's own class stays, since callers catch it.
            error.args = (f"{self.name!r} is not a folder, and the Hub refused it. {error}",)
            raise
        # The cache names a folder after the commit. A branch could move between two files.
        self.revision = file.parents[len(path.parts) - 1].name
        return file


def _says_absent(error: EntryNotFoundError) -> bool:
    """A mirror's 404 may lack the Hub's error code, and is then reported like a lost connection."""
    if isinstance(cause := error.__cause__, HfHubHTTPError):
        return cause.response.status_code == HTTPStatus.NOT_FOUND
    return not isinstance(error, LocalEntryNotFoundError)


def read_json(file: Path) -> dict[str, Any]:
    return parse_json(str(file), file.read_bytes(), dict)


def parse_json(name: str, contents: bytes, kind: type) -> Any:
    try:
        value = json.loads(contents)
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON, so it may be truncated: {error}") from error
    if not isinstance(value, kind):
        raise ValueError(f"{name} must hold a {kind.__name__}, but holds a {type(value).__name__}.")
    return value
