"""The records that frame a zip archive's members, in the ZIP64 form at any size.

zipfile cannot take bytes that are already in place, and its CRC would cost a fifth of a conversion.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Sequence

ZIP64_VERSION = 45
EPOCH_DATE = 0x21  # 1980-01-01, so that equal arrays give equal files
SEE_ZIP64 = 0xFFFFFFFF
PADDING_FIELD = struct.Struct("<2sH")


@dataclass(frozen=True)
class MemberFrame:
    """An uncompressed member of `size` bytes, whose local header lies at `offset`."""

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
            unpadded = 4 + len(self._fields(checksum, extra)) + len(self.name) + len(extra) + PADDING_FIELD.size
            padding = -(self.offset + unpadded) % self.alignment
            extra += PADDING_FIELD.pack(b"FB", padding) + b"Z" * padding  # torch's own field for this
        return b"PK\3\4" + self._fields(checksum, extra) + self.name.encode() + extra

    def directory_entry(self, checksum: int) -> bytes:
        far_offset = [self.offset] if self.offset >= SEE_ZIP64 else []
        extra = _zip64_field(self.size, self.size, *far_offset)
        made_by, place = struct.pack("<H", ZIP64_VERSION), struct.pack("<10xL", min(self.offset, SEE_ZIP64))
        return b"PK\1\2" + made_by + self._fields(checksum, extra) + place + self.name.encode() + extra

    def _fields(self, checksum: int, extra: bytes) -> bytes:
        lengths = len(self.name.encode()), len(extra)
        return struct.pack("<5H3L2H", ZIP64_VERSION, 0, 0, 0, EPOCH_DATE, checksum, SEE_ZIP64, SEE_ZIP64, *lengths)


def directory(entries: Sequence[bytes], start: int) -> bytes:
    """All that follows the last member, which ends at `start`."""
    listed, count = b"".join(entries), len(entries)
    size, short_count = len(listed), min(count, 0xFFFF)
    end64 = struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, ZIP64_VERSION, ZIP64_VERSION, 0, 0, count, count, size, start)
    locator = struct.pack("<4sLQL", b"PK\6\7", 0, start + size, 1)
    end = struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, short_count, short_count, size, min(start, SEE_ZIP64), 0)
    return listed + end64 + locator + end


def _zip64_field(*values: int) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values)
