"""Reading and writing .npz files that hold one array. Reading checks the CRC, and never unpickles."""

from __future__ import annotations

import io
import struct
import zipfile
from pathlib import Path
from typing import Mapping

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from gptmap import limits
from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import check_not_placeholder, damaged
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, CheckedRange, Container, FileArray, LazyArray, Visit
from gptmap.formats.zip import InflatedFile, MemberFrame, directory, open_archive

HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
NPY_HEADER_BYTES = 4096
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
# Rows that are dropped as padding must still be inflated, for the CRC. Vocabularies have a quarter of this.
LONGEST_COMPRESSED_AXIS = 2**20
FORTRAN_BLOCK_ELEMENTS = 2**22


def read_npz(source: SourceFile) -> LazyArray:
    """Open the single array of an .npz file without reading its values. The array must be named like the file."""
    path = source.path
    try:
        check_not_placeholder(path)
        with open_archive(path) as archive:
            member = _only_member(archive, path)
            spec, is_fortran, is_native = _read_header(archive, member, path)
    finally:  # those opened the file by its name
        source.check_unchanged()
    start = _start_of(member, source)
    if member.compress_type == zipfile.ZIP_DEFLATED:
        longest = max(spec.shape, default=0)
        limits.enforce(f"The longest axis of the compressed array in {path}", longest, LONGEST_COMPRESSED_AXIS)
        source = InflatedFile(source, range(start, start + member.compress_size), member.file_size)
        start = 0
    checked = CheckedRange(source, start, member.file_size, member.CRC)
    as_stored = ArraySpec(spec.name, spec.flat_shape[::-1], spec.dtype) if is_fortran else spec
    array: LazyArray = FileArray(as_stored, source, start + member.file_size - spec.nbytes, checked)
    if not is_native:
        array = _ByteSwappedArray(array)
    return _FortranArray(spec, array) if is_fortran else array


def _only_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    if archive.namelist() != [f"{path.stem}.npy"]:
        contents = ", ".join(archive.namelist()[:5]) or "nothing"
        raise GptmapError(f"{path} must hold one array, {path.stem}.npy, but holds {contents}.")
    member = archive.infolist()[0]
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks others without bound
        raise GptmapError(
            f"{path} is compressed by a method that numpy never uses (number {member.compress_type}).\n"
            "Save it with numpy.savez or numpy.savez_compressed."
        )
    return member


def _read_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> tuple[ArraySpec, bool, bool]:
    """Read an .npy header. Return the shape and dtype, and whether the order is Fortran and the bytes are native."""
    with archive.open(member) as stream:
        header = io.BytesIO(stream.read(NPY_HEADER_BYTES))
    shape, is_fortran, dtype = HEADER_READERS[np.lib.format.read_magic(header)](header)
    if dtype.hasobject:
        raise GptmapError(f"{path} holds Python objects. gptmap never runs a checkpoint's code; save plain arrays.")
    spec = ArraySpec(path.stem, shape, dtype.name)
    if min(shape, default=0) < 0 or header.tell() + spec.nbytes != member.file_size:
        raise damaged(path, f"its size does not fit {spec}")
    return spec, is_fortran and len(shape) > 1, dtype.isnative


def _start_of(member: zipfile.ZipInfo, source: SourceFile) -> int:
    with source.open() as file:
        file.seek(member.header_offset)
        name_and_extra: int = sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size)))
    start = member.header_offset + LOCAL_HEADER.size + name_and_extra
    size = member.file_size if member.compress_type == zipfile.ZIP_STORED else member.compress_size
    if start + size > source.size:
        raise damaged(source.path, "it ends within its array")
    return start


class _ByteSwappedArray(LazyArray):
    """An array in the other byte order."""

    def __init__(self, inner: LazyArray) -> None:
        super().__init__(inner.name, inner.shape, inner.dtype)
        self._inner = inner

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._inner.block(rows, columns).byteswap()


class _FortranArray(LazyArray):
    """An array that is stored column by column, which numpy calls Fortran order."""

    is_column_major = True

    def __init__(self, spec: ArraySpec, inner: LazyArray) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._inner = inner

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        row_range = range(self.flat_shape[0])[rows]
        column_range = range(self.flat_shape[1])[columns]
        out = np.empty((len(column_range), len(row_range)), self.dtype)
        if out.size:
            leading = self.shape[:-1]
            indices = np.unravel_index(np.arange(row_range.start, row_range.stop), leading)
            places = np.ravel_multi_index(indices, leading, order="F")
            span = range(places.min(), places.max() + 1)

            def keep(done: int, tile: np.ndarray) -> None:
                out[done : done + len(tile)] = tile.take(places - span.start, axis=1)

            self._inner.scan(column_range, span, keep)
        return out.T

    def scan(self, rows: range, columns: range, visit: Visit, least_rows: int = 1) -> None:
        """Read the array in blocks of many rows.

        It is stored by columns, so every block costs a pass over all the data.
        """
        super().scan(rows, columns, visit, 1 + FORTRAN_BLOCK_ELEMENTS // max(1, len(columns)))


class NpzContainer(Container):
    """An .npz output file that holds one array."""

    def __init__(self, name: str, spec: ArraySpec) -> None:
        header = io.BytesIO()
        fields = {"descr": np.dtype(spec.dtype).str, "fortran_order": False, "shape": spec.shape}
        np.lib.format.write_array_header_1_0(header, fields)
        self._spec = spec
        self._npy_header = header.getvalue()
        self._member = MemberFrame(f"{spec.name}.npy", len(self._npy_header) + spec.nbytes)
        super().__init__(name, [spec], self._member.start + len(self._npy_header))

    def seal(self, path: Path, checksums: Mapping[str, int]) -> Path:
        checksum = crc32_combine(crc32(self._npy_header), checksums[self._spec.name], self._spec.nbytes)
        header = self._member.local_header(checksum) + self._npy_header
        return self.frame(path, header, directory([self._member.directory_entry(checksum)], self.end))
