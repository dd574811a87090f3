"""Checks of the folder that a conversion writes to: whether it may be replaced, its free space, and its permissions."""

from __future__ import annotations

import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from gptmap.errors import GptmapError, option
from gptmap.model.unsharded import Origin


@dataclass(frozen=True)
class Destination:
    """The path that a conversion writes its folder to."""

    path: Path
    overwrite: bool
    why_no_checkpoint: Callable[[Path], str]  # returns "" for a folder that may be replaced

    def check(self, origin: Origin) -> None:
        """Refuse a path at which writing would destroy the input, or anything else of the user's."""
        _check_apart(self.path, origin)
        self._check_replaceable()

    def _check_replaceable(self) -> None:
        """Refuse a path that holds anything but a checkpoint, or that the user has not asked to replace."""
        if not os.path.lexists(self.path):
            return
        if not self.path.is_dir():
            raise GptmapError(f"The output {self.path} exists and is a file. Choose another path.")
        if os.path.ismount(self.path):
            raise GptmapError(
                f"The output {self.path} is a mount point, which cannot be replaced. Name a folder in it."
            )
        obstacle = self.why_no_checkpoint(self.path)
        overwrite = option("overwrite", True)
        if obstacle:
            raise GptmapError(
                f"The output {self.path} exists and {obstacle}.\n"
                f"Choose another path: {overwrite} replaces only a checkpoint or an empty folder."
            )
        if not self.overwrite:
            raise GptmapError(f"The output {self.path} exists. Pass {overwrite} to replace it.")


def check_free_space(destination: Path, needed: int) -> None:
    """Refuse an output that needs more bytes than its disk has free."""
    existing = next(folder for folder in destination.parents if folder.exists())
    try:
        disk = shutil.disk_usage(existing)
    except OSError:
        return
    if disk.total and needed > disk.free:  # a mount that does not know its size gives zeros
        raise GptmapError(
            f"Not enough free space for {destination}: "
            f"it needs {needed / 1e6:,.1f} MB, and the disk has {disk.free / 1e6:,.1f} MB."
        )


def private_mode(destination: Path, origin: Origin) -> int:
    """Return permissions for the output's folder that are no more open than those of its inputs or the old output.

    Only the permissions of folders count, because `save_pretrained` makes every weights file private.
    """
    files = [file.path for file in origin.files]
    folders = {destination, *(file.parent for file in files), *(file.resolve().parent for file in files)}
    mode = 0o777
    group = _group_of_new(destination)
    for folder in filter(Path.is_dir, folders | {origin.folder or destination}):
        status = folder.stat()
        # Members of another group were strangers to that folder.
        group_bits = 0o070 if status.st_gid == group else (status.st_mode & 0o007) << 3
        mode &= 0o700 | (status.st_mode & (group_bits | 0o007))
    return mode


def _group_of_new(path: Path) -> int:
    parent = next(folder for folder in path.parents if folder.exists()).stat()
    return parent.st_gid if parent.st_mode & stat.S_ISGID else os.getegid()


def _check_apart(destination: Path, origin: Origin) -> None:
    folder = origin.folder.resolve() if origin.folder else None
    if folder and (destination == folder or folder in destination.parents):
        relation = "is" if destination == folder else "is inside"
        raise GptmapError(f"The output {destination} {relation} the input. Choose another path.")
    if file := input_within(destination, origin):
        raise GptmapError(f"The output {destination} holds the input {file.name}. Choose another path.")


def input_within(folder: Path, origin: Origin) -> Path | None:
    if not folder.exists():
        return None
    for file in (source.path for source in origin.files):
        # A symbolic link and its target both count: the Hub's cache is made of them.
        for place in (file.resolve(), file.parent.resolve() / file.name):
            if folder == place or folder in place.parents:
                return file
    return None
