"""What a run has finished, so that the next can resume it."""

from __future__ import annotations

import hashlib
import re
import threading
from pathlib import Path
from typing import Mapping, NamedTuple

from gptmap.model.logical import Origin
from gptmap.running.steps import FolderPlan
from gptmap.version import __version__

ENTRY = re.compile(r"^([0-9a-f]{8}) (\S+)\n", re.MULTILINE)  # a torn last line does not match


class Fingerprint(NamedTuple):
    """Changes with the source's files, with any option that shapes the output, and with gptmap's version."""

    shared: str  # the same on every host
    inodes: str  # some network file systems number files anew on each host

    @classmethod
    def of(cls, plan: FolderPlan, origin: Origin) -> Fingerprint:
        """Of the files as they were when their headers were read."""
        inodes, files = [], []
        for file in origin.files:
            inode, *size_and_times = file.signature
            inodes.append(inode)
            files.append((str(file.path.resolve()), size_and_times))
        facts = (
            __version__,
            origin.reading,
            files,
            [(step.source, step.targets) for step in plan.steps],
            [container.name for container in plan.containers],
            [(name, content if isinstance(content, bytes) else None) for name, content in plan.documents.items()],
        )
        return cls(_digest(facts), _digest(inodes))


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Journal:
    """The checksum of each finished array. Each rank has its own file, since NFS cannot append atomically."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._own, self._lock = folder, folder / f"journal.{rank}", threading.Lock()
        self._fingerprint = folder / "fingerprint"

    def begin(self, fingerprint: Fingerprint) -> None:
        self._fingerprint.write_text(" ".join(fingerprint))

    def begun_with(self) -> Fingerprint | None:
        text = self._fingerprint.read_text("ascii", errors="replace") if self._fingerprint.exists() else ""
        shared, _, inodes = text.partition(" ")
        return Fingerprint(shared, inodes) if text else None

    def record(self, checksums: Mapping[str, int]) -> None:
        with self._lock, open(self._own, "a", encoding="utf-8") as file:
            file.writelines(f"{checksum:08x} {name}\n" for name, checksum in checksums.items())

    def checksums(self) -> dict[str, int]:
        texts = (path.read_text("utf-8", errors="replace") for path in self._folder.glob("journal.*"))
        return {name: int(checksum, 16) for text in texts for checksum, name in ENTRY.findall(text)}
