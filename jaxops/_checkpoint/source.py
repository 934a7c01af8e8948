"""Finds a checkpoint's files, in a folder or in one commit of a repository on the Hub."""

import contextlib
import copy
import glob
import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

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
        self.name, self.hub_options, self._subfolder = name, hub_options, subfolder or ""
        self._files: _Folder | _Repository
        if (folder := Path(name).expanduser()).is_dir():
            self._files = _Folder(folder)
        elif isinstance(name, str) and not name.startswith(("/", ".", "~")):
            self._files = _Repository(name, revision, hub_options)
        else:
            raise FileNotFoundError(f"{name} is not a folder. Name the one with {CONFIG} in it.")

    @property
    def revision(self) -> str | None:
        """The commit, once a file has been found."""
        return self._files.revision

    @property
    def origin(self) -> tuple[str | None, str | None]:
        """A name and a revision that lead here from anywhere, if there are such."""
        if isinstance(self._files, _Folder):
            return str((self._files.folder / self._subfolder).resolve()), None
        return (None, None) if self._subfolder else (str(self.name), self.revision)

    def within(self, folder: str) -> "Source":
        """A subfolder, at the same commit."""
        if not folder:
            return self
        inner = copy.copy(self)
        inner._subfolder = self._path(folder)
        return inner

    def find(self, *names: str) -> Path:
        """The first of these files that there is."""
        if file := next(filter(None, map(self.available, names)), None):
            return file
        raise self._files.not_found(self._subfolder, " or ".join(names))

    def get(self, name: str) -> Path | None:
        """A file that need not exist. It is an error if it does, and cannot be had."""
        return self.available(name) or (self.find(name) if self.exists(name) else None)

    def available(self, name: str) -> Path | None:
        """The file, unless it does not exist or the Hub is out of reach."""
        return self._files.available(self._path(name))

    def expected(self, name: str) -> Path | None:
        """`available`, but asked for even if it is not listed, as on some mirrors."""
        return self._files.available(self._path(name), trusts_listing=False)

    def exists(self, name: str) -> bool | None:
        """None if the Hub is out of reach, and its cache does not know."""
        return True if self.available(name) else self._files.is_listed(self._path(name))

    def _path(self, name: str) -> str:
        return Path(self._subfolder, name).as_posix()


class _Folder:
    revision = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def available(self, path: str, trusts_listing: bool = True) -> Path | None:
        file = self.folder / path
        if file.is_symlink() and not file.exists():
            raise FileNotFoundError(f"{file} links to {file.readlink()}, which does not exist.")
        return file if file.exists() else None

    def is_listed(self, path: str) -> bool:
        return (self.folder / path).exists()

    def not_found(self, subfolder: str, names: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self.folder / subfolder} has no {names}.")


class _Repository:
    """Most of the files that a checkpoint may have are absent, and each costs a request to rule
    out. So the commit is listed, once, and the cache keeps that list for later and for offline use.
    """

    def __init__(self, name: str, revision: str | None, options: dict[str, Any]) -> None:
        self.name, self.revision, self._options = name, revision, options
        self._cache = options.get("cache_dir")
        self._found: dict[str, Path] = {}
        self._absent: set[str] = set()
        self._listing: set[str] | None = None
        self._has_asked_for_listing = False
        self._last_error: BaseException | None = None
        # Why the Hub is no longer asked, if that was not the caller's wish.
        self._outage: BaseException | None = None

    def available(self, path: str, trusts_listing: bool = True) -> Path | None:
        is_unlisted = trusts_listing and self._listing and path not in self._listing
        is_ruled_out = path in self._absent or is_unlisted
        if path not in self._found and not is_ruled_out:
            self._download(path)
        return self._found.get(path)

    def is_listed(self, path: str) -> bool | None:
        if self._listing:
            return path in self._listing
        note = huggingface_hub.try_to_load_from_cache(self.name, path, self._cache, self.revision)
        return False if note or path in self._absent else None

    def not_found(self, subfolder: str, names: str) -> FileNotFoundError:
        error = FileNotFoundError(
            f"{self.name!r} is not a folder, and neither the Hugging Face Hub nor its cache gave "
            f"{names} for it. {self._outage or self._last_error or ''}"
        )
        error.__cause__ = self._last_error
        return error

    def _download(self, path: str) -> None:
        try:
            file = huggingface_hub.hf_hub_download(
                self.name, path, revision=self.revision, **self._options
            )
        except EntryNotFoundError as error:
            self._last_error = error.__cause__ or error
            if _says_absent(error):
                self._absent.add(path)
                self._ask_for_listing()
            elif not self._options.get("local_files_only"):
                self._outage = self._last_error
                # So as not to wait for the Hub at each file.
                self._options = self._options | {"local_files_only": True}
        except HFValidationError as error:
            raise FileNotFoundError(
                f"{self.name!r} is not a folder, nor a name that a repository could have."
            ) from error
        except HfHubHTTPError as error:
            # The Hub's own class stays, since callers catch it.
            error.args = (f"{self.name!r} is not a folder, and the Hub refused it. {error}",)
            raise
        else:
            self._found[path] = Path(file)
            # The cache names a folder after the commit. A branch could move between two files.
            self.revision = Path(file).parents[path.count("/")].name
            self._read_listing()

    def _ask_for_listing(self) -> None:
        """Only once the Hub has answered, since this request has no time limit."""
        if self._has_asked_for_listing or not self._found:
            return
        self._has_asked_for_listing = True
        # Fetches nothing but the list. A mirror may have none, and is then asked file by file.
        with contextlib.suppress(OSError, ValueError):
            huggingface_hub.snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=glob.escape(next(iter(self._found))),
                tqdm_class=_NoProgressBar,
                **self._options,
            )
        self._read_listing()

    def _read_listing(self) -> None:
        with contextlib.suppress(CachedRepoTreeNotFoundError):
            self._listing = self._listing or {
                file.path
                for file in huggingface_hub.get_cached_repo_tree(
                    self.name, revision=self.revision, cache_dir=self._cache
                )
            }


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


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
