"""The frame of an .npz file of one array."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Mapping

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from gptmap.formats.container import Container
from gptmap.formats.stored import ArraySpec
from gptmap.formats.zip_records import MemberFrame, directory


class NpzContainer(Container):
    def __init__(self, name: str, spec: ArraySpec) -> None:
        header = io.BytesIO()
        fields = {"descr": np.dtype(spec.dtype).str, "fortran_order": False, "shape": spec.shape}
        np.lib.format.write_array_header_1_0(header, fields)
        self._spec, self._npy_header = spec, header.getvalue()
        self._member = MemberFrame(f"{spec.name}.npy", len(self._npy_header) + spec.nbytes)
        super().__init__(name, [spec], self._member.start + len(self._npy_header))

    def seal(self, path: Path, checksums: Mapping[str, int]) -> Path:
        checksum = crc32_combine(crc32(self._npy_header), checksums[self._spec.name], self._spec.nbytes)
        header = self._member.local_header(checksum) + self._npy_header
        return self.frame(path, header, directory([self._member.directory_entry(checksum)], self.end))
