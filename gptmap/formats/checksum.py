"""CRC-32 of part of a file."""

from __future__ import annotations

from pathlib import Path

from zlib_ng.zlib_ng import crc32

CHUNK_BYTES = 2**19


def file_crc32(path: Path, offset: int, size: int) -> int | None:
    """None if the file ends too soon."""
    checksum, buffer = 0, memoryview(bytearray(min(size, CHUNK_BYTES)))
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while size:
            count = file.readinto(buffer[:size])
            if not count:
                return None
            checksum, size = crc32(buffer[:count], checksum), size - count
    return checksum
