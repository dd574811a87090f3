"""An input file, held to what it was when it was first seen."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Iterator

from gptmap.errors import GptmapError


class SourceFile:
    """Made before the file's header is read, so that no read can mix two versions of it."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path, self.size, self.signature = path, status.st_size, _signature(status)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Unbuffered. What was read counts only if the block ends without an error."""
        with open(self.path, "rb", buffering=0) as file:
            self._check(os.fstat(file.fileno()))
            try:
                yield file
            finally:  # a change explains any other failure
                self._check(os.fstat(file.fileno()))

    def check_unchanged(self) -> None:
        self._check(self.path.stat())

    def _check(self, status: os.stat_result) -> None:
        if _signature(status) != self.signature:
            raise GptmapError(f"The source changed while it was read: {self.path}.\nTry again once it is complete.")


def _signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
