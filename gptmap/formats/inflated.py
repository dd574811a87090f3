"""A deflated zip member, read at any offset. Nothing is unpacked to disk, and only what is asked for is kept."""

from __future__ import annotations

import io
import threading
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Iterator

from gptmap.formats.diagnosis import damaged
from gptmap.formats.source_file import SourceFile

if TYPE_CHECKING:
    import zlib

    from _typeshed import WriteableBuffer
else:
    from zlib_ng import zlib_ng as zlib  # the same interface, but its own stubs lack some of it

INPUT_BYTES, OUTPUT_BYTES = 2**16, 2**20
BOOKMARKS = 32  # each holds the inflater's state, of about 100 kB
RECENT_MEMBERS = 6  # a thread works on one or two weights at a time, and a quantised weight is three arrays


class InflatedFile(SourceFile):
    """The member as a file of its own. Its deflated bytes lie in this range of the archive."""

    _thread = threading.local()

    def __init__(self, archive: SourceFile, deflated: range, size: int) -> None:
        self.path, self.size, self.signature = archive.path, size, archive.signature
        self._deflated = deflated

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        if not hasattr(self._thread, "stream_of"):
            self._thread.stream_of = lru_cache(RECENT_MEMBERS)(lambda member: _Stream(member._deflated, member.size))
        stream = self._thread.stream_of(self)
        with super().open() as stream.archive:
            try:
                yield stream
            except zlib.error as error:
                raise damaged(self.path, error) from error

    def is_worth_skipping(self, size: int) -> bool:
        return False


class _Stream(io.RawIOBase):
    """Seeking resumes from the nearest bookmark. They are left at even distances, on the first way through."""

    archive: io.RawIOBase

    def __init__(self, deflated: range, size: int) -> None:
        self._unread, self._position = deflated, 0
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._bookmarks = [(self._inflater.copy(), deflated)]
        self._spacing = max(OUTPUT_BYTES, size // BOOKMARKS)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        index = min(offset // self._spacing, len(self._bookmarks) - 1)
        if not index * self._spacing <= self._position <= offset:
            inflater, self._unread = self._bookmarks[index]
            self._inflater, self._position = inflater.copy(), index * self._spacing
        while self._position < offset and self._inflate(offset - self._position):
            pass
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer)
        data = self._inflate(len(out))
        out[: len(data)] = data
        return len(data)

    def _inflate(self, most: int) -> bytes:
        """The next bytes, or none at the end."""
        next_bookmark = len(self._bookmarks) * self._spacing
        most = min(most, OUTPUT_BYTES, next_bookmark - self._position)
        data = b""
        while not data and not self._inflater.eof:
            self.archive.seek(self._unread.start)
            deflated = self.archive.read(min(INPUT_BYTES, len(self._unread)))
            data = self._inflater.decompress(deflated, most)
            self._unread = self._unread[len(deflated) - len(self._inflater.unconsumed_tail) :]
            if not deflated:
                break
        self._position += len(data)
        if self._position == next_bookmark:
            self._bookmarks.append((self._inflater.copy(), self._unread))
        return data
