"""Reading and writing the zip archives behind .npz and torch files.

gptmap writes the zip headers itself, always in the ZIP64 form. The zipfile module cannot add headers around data that
is already in the file, and its CRC would take a fifth of a conversion's time.
"""

from __future__ import annotations

import io
import struct
import threading
import zipfile
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import damaged
from gptmap.formats.source_file import SourceFile, WholeReadFile

INPUT_BYTES = 2**16
OUTPUT_BYTES = 2**20
BOOKMARKS = 32  # each holds the inflater's state, of about 100 kB
RECENT_MEMBERS = 6  # a thread works on one or two weights at a time, and a quantised weight is three arrays

ZIP64_VERSION = 45
EPOCH_DATE = 0x21  # 1980-01-01, so that equal arrays give equal files
SEE_ZIP64 = 0xFFFFFFFF
PADDING_FIELD = struct.Struct("<2sH")


class _BoundedFile(WholeReadFile):
    """A file that refuses very large reads, so that a damaged zip cannot make zipfile allocate without limit."""

    def read(self, size: int | None = -1) -> bytes:
        limits.enforce(f"The header size of {self.name!s} in bytes", size or 0, limits.HEADER_BYTES)
        return super().read(size)


class _FileWindow(io.RawIOBase):
    """A range of a file's bytes, read as if it were the whole file."""

    def __init__(self, file: io.RawIOBase, window: range) -> None:
        self._file = file
        self._window = window
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._window)}[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        wanted = self._window[self._position :][: size if size >= 0 else None]
        self._file.seek(wanted.start)
        data = self._file.read(len(wanted)) or b""
        self._position += len(data)
        return data


@contextmanager
def open_archive(path: Path, window: range | None = None) -> Iterator[zipfile.ZipFile]:
    """Open a zip file, or an archive that takes up this range of a larger file."""
    with _BoundedFile(path) as file:
        try:
            with zipfile.ZipFile(file if window is None else _FileWindow(file, window)) as archive:
                yield archive
        except GptmapError:
            raise
        except Exception as error:  # zipfile, zlib and numpy raise a dozen kinds on damaged input
            raise damaged(path, error) from error


if TYPE_CHECKING:
    import zlib

    from _typeshed import WriteableBuffer
else:
    from zlib_ng import zlib_ng as zlib  # the same interface, but its own stubs lack some of it


class InflatedFile(SourceFile):
    """A compressed member of a zip archive, which can be read as if it were an uncompressed file."""

    _thread = threading.local()

    def __init__(self, archive: SourceFile, deflated: range, size: int) -> None:
        self.path = archive.path
        self.size = size
        self.signature = archive.signature
        self._deflated = deflated

    @contextmanager
    def open(self) -> Iterator[io.RawIOBase]:
        if not hasattr(self._thread, "stream_of"):
            self._thread.stream_of = lru_cache(RECENT_MEMBERS)(
                lambda member: _InflatingStream(member._deflated, member.size)
            )
        stream = self._thread.stream_of(self)
        with super().open() as stream.archive:
            try:
                yield stream
            except zlib.error as error:
                raise damaged(self.path, error) from error

    def is_worth_skipping(self, size: int) -> bool:
        return False


class _InflatingStream(io.RawIOBase):
    """A seekable stream of a compressed zip member.

    It saves the decompressor's state at regular distances, and a seek resumes from the nearest of those bookmarks.
    """

    archive: io.RawIOBase

    def __init__(self, deflated: range, size: int) -> None:
        self._unread = deflated
        self._position = 0
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._bookmarks = [(self._inflater.copy(), deflated)]
        self._spacing = max(OUTPUT_BYTES, size // BOOKMARKS)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        index = min(offset // self._spacing, len(self._bookmarks) - 1)
        if not index * self._spacing <= self._position <= offset:
            inflater, self._unread = self._bookmarks[index]
            self._inflater = inflater.copy()
            self._position = index * self._spacing
        while self._position < offset and self._inflate(offset - self._position):
            pass
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer)
        data = self._inflate(len(out))
        out[: len(data)] = data
        return len(data)

    def _inflate(self, most: int) -> bytes:
        """Decompress and return the next bytes. At the end of the member, return no bytes."""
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


class MemberFrame(NamedTuple):
    """The headers of one uncompressed zip member of `size` bytes, which starts at `offset` in the archive."""

    name: str
    size: int
    offset: int = 0
    alignment: int = 1  # of the data

    @property
    def start(self) -> int:
        return self.offset + len(self.local_header(0))

    @property
    def end(self) -> int:
        return self.start + self.size

    def local_header(self, checksum: int) -> bytes:
        extra = _zip64_field(self.size, self.size)
        if self.alignment > 1:
            unpadded = 4 + len(self._shared_fields(checksum, extra)) + len(self.name) + len(extra) + PADDING_FIELD.size
            padding = -(self.offset + unpadded) % self.alignment
            extra += PADDING_FIELD.pack(b"FB", padding) + b"Z" * padding  # torch's own field for this
        return b"PK\3\4" + self._shared_fields(checksum, extra) + self.name.encode() + extra

    def directory_entry(self, checksum: int) -> bytes:
        far_offset = [self.offset] if self.offset >= SEE_ZIP64 else []
        extra = _zip64_field(self.size, self.size, *far_offset)
        made_by = struct.pack("<H", ZIP64_VERSION)
        place = struct.pack("<10xL", min(self.offset, SEE_ZIP64))
        return b"PK\1\2" + made_by + self._shared_fields(checksum, extra) + place + self.name.encode() + extra

    def _shared_fields(self, checksum: int, extra: bytes) -> bytes:
        lengths = len(self.name.encode()), len(extra)
        return struct.pack("<5H3L2H", ZIP64_VERSION, 0, 0, 0, EPOCH_DATE, checksum, SEE_ZIP64, SEE_ZIP64, *lengths)


def directory(entries: Sequence[bytes], start: int) -> bytes:
    """Build the central directory of a zip archive. `start` is the offset at which it will be written."""
    listed = b"".join(entries)
    count = len(entries)
    size = len(listed)
    short_count = min(count, 0xFFFF)
    end64 = struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, ZIP64_VERSION, ZIP64_VERSION, 0, 0, count, count, size, start)
    locator = struct.pack("<4sLQL", b"PK\6\7", 0, start + size, 1)
    end = struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, short_count, short_count, size, min(start, SEE_ZIP64), 0)
    return listed + end64 + locator + end


def _zip64_field(*values: int) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values)
