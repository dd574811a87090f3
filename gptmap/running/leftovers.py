"""Telling gptmap's own files in a partial folder from anybody else's."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from gptmap.running.claim import CLAIM, LOCK

SCRATCH_FILE = re.compile(r"fingerprint|stop|journal\.[0-9]+|(document-)?[0-9]+\.(part|sealed)")
RUN_FOLDER = re.compile(r"(files|new|old)\.[0-9a-f]{16}")
# What file systems leave of open files that were deleted, and what Finder leaves. Neither deleted nor an obstacle.
SYSTEM_FILE = re.compile(r"\.nfs[0-9a-fA-F.]+|\.fuse_hidden[0-9a-f]+|\.DS_Store|\._.*")


@dataclass
class Leftovers:
    files: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # each "new" before its "old"
    foreign: list[Path] = field(default_factory=list)


def sort_leftovers(folder: Path) -> Leftovers:
    """Sort everything in the partial folder but its claims."""
    found = Leftovers()
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except FileNotFoundError:
        return found
    for entry in entries:
        path, is_file = folder / entry.name, entry.is_file(follow_symlinks=False)
        if is_file and _is_own_file(entry.name):
            found.files.append(path)
        elif entry.is_dir(follow_symlinks=False) and RUN_FOLDER.fullmatch(entry.name):
            found.folders.append(path)
        elif not (is_file and _is_harmless(entry.name)) and os.path.lexists(path):
            found.foreign.append(path)
    return found


def _is_own_file(name: str) -> bool:
    return bool(SCRATCH_FILE.fullmatch(name) or LOCK.fullmatch(name))


def _is_harmless(name: str) -> bool:
    return bool(CLAIM.fullmatch(name) or SYSTEM_FILE.fullmatch(name))
