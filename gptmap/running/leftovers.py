"""Telling gptmap's own files in a partial folder from anybody else's."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable

from gptmap.running.claim import CLAIM, FORMER_LOCK, LOCK

SCRATCH_FILE = re.compile(r"fingerprint|stop|journal\.[0-9]+|(document-)?[0-9]+\.(part|sealed)")
RUN_FOLDER = re.compile(r"(new|old)\.[0-9a-f]{16}")
# Names that anybody might choose: release 1.0's for the two above, and where a caller gathers its files.
PLAIN_FOLDERS = ("new", "old", "files")
# What file systems leave of open files that were deleted, and what Finder leaves. Neither deleted nor an obstacle.
SYSTEM_FILE = re.compile(r"\.nfs[0-9a-fA-F.]+|\.fuse_hidden[0-9a-f]+|\.DS_Store|\._.*")


@dataclass
class Leftovers:
    files: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # each "new" before its "old"
    foreign: list[Path] = field(default_factory=list)


def sort_leftovers(folder: Path, destination: Path, is_output: Callable[[Path], bool]) -> Leftovers:
    """Everything in the partial folder but claims. `is_output` says whether a folder holds only what a run writes."""
    found = Leftovers()
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except FileNotFoundError:
        return found
    has_been_claimed = any(entry.name == FORMER_LOCK or CLAIM.fullmatch(entry.name) for entry in entries)

    def is_own_folder(path: Path) -> bool:
        if RUN_FOLDER.fullmatch(path.name):
            return True
        was_moved_aside = path.name == "old" and not destination.exists()
        return path.name in PLAIN_FOLDERS and (has_been_claimed or was_moved_aside) and is_output(path)

    for entry in entries:
        path, is_file = folder / entry.name, entry.is_file(follow_symlinks=False)
        if is_file and _is_own_file(entry.name):
            found.files.append(path)
        elif entry.is_dir(follow_symlinks=False) and is_own_folder(path):
            found.folders.append(path)
        elif not (is_file and _is_harmless(entry.name)) and os.path.lexists(path):
            found.foreign.append(path)
    return found


def _is_own_file(name: str) -> bool:
    return bool(name == FORMER_LOCK or SCRATCH_FILE.fullmatch(name) or LOCK.fullmatch(name))


def _is_harmless(name: str) -> bool:
    return bool(CLAIM.fullmatch(name) or SYSTEM_FILE.fullmatch(name))
