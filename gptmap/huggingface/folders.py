"""A model's folder, on disk or on the Hub."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Collection, NamedTuple, Protocol

from gptmap.errors import GptmapError
from gptmap.huggingface.hub import Repository
from gptmap.kinds import PathLike
from gptmap.spelling import option

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Folder(Protocol):
    @property
    def path(self) -> Path:
        """Where its files are, once they are fetched."""

    @property
    def names(self) -> Collection[str]: ...

    @property
    def is_reached(self) -> bool:
        """False if the cache stands in for the Hub, and so may simply lack a file that is not found."""

    def check_reached(self) -> None:
        """Call this before saying that a file is absent."""

    def has(self, name: str) -> bool: ...

    def fetch(self, name: str) -> Path: ...


@dataclass(frozen=True)
class LocalFolder:
    path: Path
    is_reached = True

    @cached_property
    def names(self) -> Collection[str]:
        return sorted(name for name in os.listdir(self.path) if not name.startswith("."))

    def check_reached(self) -> None:
        pass

    def has(self, name: str) -> bool:
        """A link that leads nowhere counts, so that it is reported and no other file is read in its place."""
        return os.path.lexists(self.path / name)

    def fetch(self, name: str) -> Path:
        return self.path / name

    def __str__(self) -> str:
        return str(self.path)


class Place(NamedTuple):
    folder: Folder
    file: str | None = None  # if the user named one


def local_path(source: PathLike) -> Path | None:
    """The existing path, or None for a Hub id."""
    if not isinstance(source, (str, os.PathLike)):
        raise GptmapError(f"A path or a Hub id is needed, not a {type(source).__name__}.")
    path = Path(os.path.expanduser(source))
    if os.fspath(source) and path.exists():
        return path
    if isinstance(source, str) and HUB_ID.fullmatch(source):
        return None
    raise GptmapError(f"{os.fspath(source) or 'An empty path'} does not exist.")


def locate(source: PathLike, revision: str | None = None, cache_dir: str | None = None) -> Place:
    path = local_path(source)
    if path is None:
        return Place(Repository(str(source), revision, cache_dir))
    check_no_revision(revision)
    return Place(LocalFolder(path)) if path.is_dir() else Place(LocalFolder(path.parent), path.name)


def check_no_revision(revision: str | None) -> None:
    if revision:
        raise GptmapError(f"{option('revision')} applies to a Hub id, and the source is local.")
