"""Reading an input file, with a check that it does not change while it is read."""

from __future__ import annotations

import io
import os
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from gptmap.compiled import library
from gptmap.errors import GptmapError

if TYPE_CHECKING:
    import numpy as np

# The bytes that can be copied in the time of one more read, from C and from Python.
COMPILED_READ_BYTES = 3 * 2**10
PYTHON_READ_BYTES = 2**15
READ_AHEAD_BYTES = 2**17  # Linux may ignore the rest of a longer request


class WholeReadFile(io.FileIO):
    """An unbuffered file whose `read` returns all the bytes that were asked for, unless the file ends."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return self.readall()
        parts = []
        while size and (part := super().read(size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


class SourceFile:
    """An input file, with the size and times that it had when it was first seen.

    Create it before reading the file's header. Every later read is refused if the file has changed since.
    """

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path = path
        self.size = status.st_size
        self.signature = _signature(status)

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        """Open the file without buffering. If the file has changed when the block ends, raise an error."""
        try:
            file = WholeReadFile(self.path)
        except FileNotFoundError as error:
            raise self._changed() from error
        with file:
            self._check(os.fstat(file.fileno()))
            try:
                yield file
            finally:  # a change explains any other failure
                self._check(os.fstat(file.fileno()))

    def check_unchanged(self) -> None:
        with self.open():  # NFS answers a mere stat from its cache
            pass

    def is_worth_skipping(self, size: int) -> bool:
        """Whether it is faster to seek past this many unwanted bytes than to read through them."""
        return size > (COMPILED_READ_BYTES if library.kernel else PYTHON_READ_BYTES)

    def _check(self, status: os.stat_result) -> None:
        if _signature(status) != self.signature:
            raise self._changed()

    def _changed(self) -> GptmapError:
        return GptmapError(f"The source changed while it was read: {self.path}.\nTry again once it is complete.")


def _signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_at(file: io.RawIOBase, offset: int, out: memoryview) -> bool:
    """Fill a buffer from this offset of a file. Return False if the file ends too soon."""
    file.seek(offset)
    while out:
        count = file.readinto(out)
        if not count:
            return False
        out = out[count:]
    return True


def read_runs(file: io.RawIOBase, offset: int, stride: int, out: np.ndarray) -> bool:
    """Read evenly spaced ranges of a file into the rows of an array. The ranges start `stride` bytes apart.

    Return False if the file ends too soon.
    """
    count, length = out.shape
    done = library.kernel.gather(file.fileno(), offset, stride, out.ctypes.data, length, count) if library.kernel else 0
    return all(read_at(file, offset + row * stride, out[row].data) for row in range(done, count))


def read_ahead(file: io.RawIOBase, offset: int, size: int) -> None:
    """Ask the system to fetch these bytes from the disk."""
    if hasattr(os, "posix_fadvise"):
        for start in range(offset, offset + size, READ_AHEAD_BYTES):
            os.posix_fadvise(file.fileno(), start, READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
