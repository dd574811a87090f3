"""A model's folder, on disk or on the Hub."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Collection, Protocol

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

    def fetch(self, name: str) -> Path: ...


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    @cached_property
    def names(self) -> Collection[str]:
        return sorted(name for name in os.listdir(self.path) if not name.startswith("."))

    def fetch(self, name: str) -> Path:
        return self.path / name

    def __str__(self) -> str:
        return str(self.path)


def local_path(source: PathLike) -> Path | None:
    """The existing path, or None for a Hub id."""
    path = Path(os.path.expanduser(source))
    if os.fspath(source) and path.exists():
        return path
    if isinstance(source, str) and HUB_ID.fullmatch(source):
        return None
    raise GptmapError(f"{os.fspath(source) or 'An empty path'} does not exist.")


def locate(source: PathLike, revision: str | None = None, cache_dir: str | None = None) -> tuple[Folder, str | None]:
    """The folder, and the file in it if the source names one."""
    path = local_path(source)
    if path is None:
        return Repository(str(source), revision, cache_dir), None
    check_no_revision(revision)
    return (LocalFolder(path), None) if path.is_dir() else (LocalFolder(path.parent), path.name)


def check_no_revision(revision: str | None) -> None:
    if revision:
        raise GptmapError(f"{option('revision')} applies to a Hub id, and the source is local.")
