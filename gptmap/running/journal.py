"""What a run has finished, so that the next can resume it."""

from __future__ import annotations

import hashlib
import re
import threading
from pathlib import Path
from typing import Mapping

from gptmap.model.logical import Origin
from gptmap.running.steps import FolderPlan
from gptmap.version import __version__

ENTRY = re.compile(r"^([0-9a-f]{8}) (\S+)\n", re.MULTILINE)  # a torn last line does not match


def fingerprint(plan: FolderPlan, origin: Origin) -> str:
    """Changes with the source's files, with any option that shapes the output, and with gptmap's version."""
    copied = [source for source in plan.documents.values() if isinstance(source, Path)]
    stats = [(path.resolve(), path.stat()) for path in (*(file.path for file in origin.files), *copied)]
    facts = (
        __version__,
        origin.reading,
        [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats],
        [(step.source, step.targets) for step in plan.steps],
        [container.name for container in plan.containers],
        [(name, content if isinstance(content, bytes) else None) for name, content in plan.documents.items()],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Journal:
    """The checksum of each finished array. Each rank has its own file, since NFS cannot append atomically."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._own, self._lock = folder, folder / f"journal.{rank}", threading.Lock()
        self._fingerprint = folder / "fingerprint"

    def begin(self, fingerprint: str) -> None:
        self._fingerprint.write_text(fingerprint)

    def begun_with(self) -> str:
        return self._fingerprint.read_text(errors="replace") if self._fingerprint.exists() else ""

    def record(self, checksums: Mapping[str, int]) -> None:
        with self._lock, open(self._own, "a") as file:
            file.writelines(f"{checksum:08x} {name}\n" for name, checksum in checksums.items())

    def checksums(self) -> dict[str, int]:
        texts = (path.read_text(errors="replace") for path in self._folder.glob("journal.*"))
        return {name: int(checksum, 16) for text in texts for checksum, name in ENTRY.findall(text)}
