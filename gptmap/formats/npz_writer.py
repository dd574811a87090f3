"""The frame of an .npz file of one array.

zipfile cannot take bytes that are already in place, and its CRC would cost a fifth of a conversion.
"""

from __future__ import annotations

import io
import struct
from pathlib import Path
from typing import Mapping

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from gptmap.formats.container import Container
from gptmap.formats.stored import ArraySpec

ZIP64_VERSION = 45
EPOCH_DATE = 0x21  # 1980-01-01, so that equal arrays give equal files
SEE_ZIP64 = 0xFFFFFFFF


class NpzContainer(Container):
    def __init__(self, name: str, spec: ArraySpec) -> None:
        header = io.BytesIO()
        fields = {"descr": np.dtype(spec.dtype).str, "fortran_order": False, "shape": spec.shape}
        np.lib.format.write_array_header_1_0(header, fields)
        self._spec, self._npy_header = spec, header.getvalue()
        super().__init__(name, [spec], len(self._records(0)[0]) + len(self._npy_header))

    def seal(self, path: Path, checksums: Mapping[str, int]) -> Path:
        checksum = crc32_combine(crc32(self._npy_header), checksums[self._spec.name], self._spec.nbytes)
        local, central = self._records(checksum)
        size, start = len(central), self.end
        end64 = struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, ZIP64_VERSION, ZIP64_VERSION, 0, 0, 1, 1, size, start)
        locator = struct.pack("<4sLQL", b"PK\6\7", 0, start + size, 1)
        end = struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, size, min(start, SEE_ZIP64), 0)
        return self.frame(path, local + self._npy_header, central + end64 + locator + end)

    def _records(self, checksum: int) -> tuple[bytes, bytes]:
        """The member's local header and directory entry, in the ZIP64 form at any size."""
        member, size = f"{self._spec.name}.npy".encode(), len(self._npy_header) + self._spec.nbytes
        extra = struct.pack("<2H2Q", 1, 16, size, size)
        entry = struct.pack(
            "<5H3L2H", ZIP64_VERSION, 0, 0, 0, EPOCH_DATE, checksum, SEE_ZIP64, SEE_ZIP64, len(member), len(extra)
        )
        local = b"PK\3\4" + entry + member + extra
        central = b"PK\1\2" + struct.pack("<H", ZIP64_VERSION) + entry + bytes(14) + member + extra
        return local, central
