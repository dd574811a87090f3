"""CRC-32 of part of a file, taken where possible from bytes that are read anyway."""

from __future__ import annotations

import io
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Iterator

from zlib_ng.zlib_ng import crc32

from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import damaged
from gptmap.formats.source_file import SourceFile, read_at

CHUNK_BYTES = 2**19

_postponed: ContextVar[set[CheckedRange] | None] = ContextVar("postponed checks", default=None)


def file_crc32(path: Path, offset: int, size: int) -> int | None:
    """None if the file ends too soon."""
    with io.FileIO(path) as file:
        return _continued(0, file, offset, offset + size)


def _continued(checksum: int, file: io.RawIOBase, start: int, end: int) -> int | None:
    buffer = memoryview(bytearray(min(end - start, CHUNK_BYTES)))
    for offset in range(start, end, CHUNK_BYTES):
        chunk = buffer[: end - offset]
        if not read_at(file, offset, chunk):
            return None
        checksum = crc32(chunk, checksum)
    return checksum


class CheckedRange:
    """Bytes of a file that must have this CRC, as a zip member's must. They are checked once, if they are used."""

    def __init__(self, file: SourceFile, start: int, size: int, crc: int) -> None:
        self._file, self._end, self._expected = file, start + size, crc
        self._position, self._checksum = start, 0  # of the bytes before that position
        self._lock = threading.Lock()

    def require(self) -> None:
        """Check now, or when the postponed checks finish."""
        postponed = _postponed.get()
        if postponed is None:
            self.check()
        else:
            postponed.add(self)

    def awaits(self, end: int) -> bool:
        """Whether some bytes before this offset are still to be read."""
        return self._position < end

    def feed(self, file: io.RawIOBase, start: int, data: memoryview) -> None:
        """Take bytes that were read anyway. Any that were skipped before them are read now."""
        with self._lock:
            self._catch_up(file, start)
            fresh = data[self._position - start : self._end - start]
            self._checksum, self._position = crc32(fresh, self._checksum), self._position + len(fresh)

    def check(self) -> None:
        with self._lock:
            if self._position < self._end:
                with self._file.open() as file:
                    self._catch_up(file, self._end)
        if self._checksum != self._expected:
            self._file.check_unchanged()
            raise damaged(self._file.path, "bad CRC-32")

    def _catch_up(self, file: io.RawIOBase, end: int) -> None:
        if self._position < end:
            checksum = _continued(self._checksum, file, self._position, end)
            if checksum is None:
                raise damaged(self._file.path, "it ends within an array")
            self._checksum, self._position = checksum, end


class PostponedChecks:
    """Lets a reader feed the checksums as it goes, and so read only once. Nothing read counts before `finish`."""

    def __init__(self) -> None:
        self._ranges: set[CheckedRange] = set()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _postponed.set(self._ranges)
        try:
            yield
        except GptmapError:
            self.finish()  # a damaged file explains a bad value
            raise
        finally:
            _postponed.reset(token)

    def finish(self) -> None:
        for checked in self._ranges:
            checked.check()


@contextmanager
def postponed_checks() -> Iterator[None]:
    """Check what this thread reads in the block at the block's end."""
    checks = PostponedChecks()
    with checks.collecting():
        yield
    checks.finish()
