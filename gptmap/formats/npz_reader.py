"""Reading an .npz file of one array in bands, without pickles and with its CRC checked."""

from __future__ import annotations

import io
import shutil
import struct
import tempfile
import threading
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import IO, Callable

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.archive import open_archive
from gptmap.formats.checksum import file_crc32
from gptmap.formats.diagnosis import check_not_placeholder, damaged
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, FileArray, Stored, map_rows

HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
NPY_HEADER_BYTES = 4096
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field


def read_npz(source: SourceFile) -> Stored:
    """The array, which must be the only one and be named as the file is."""
    path = source.path
    check_not_placeholder(path)
    with open_archive(path) as archive:
        if archive.namelist() != [f"{path.stem}.npy"]:
            found = ", ".join(archive.namelist()[:5]) or "nothing"
            raise GptmapError(f"{path} must hold one array, {path.stem}.npy, but holds {found}.")
        member = archive.infolist()[0]
        with archive.open(member) as stream:
            start = io.BytesIO(stream.read(NPY_HEADER_BYTES))
        shape, fortran_order, dtype = HEADER_READERS[np.lib.format.read_magic(start)](start)
        if dtype.hasobject:
            raise GptmapError(f"{path} holds Python objects. gptmap never runs a checkpoint's code; save plain arrays.")
        spec = ArraySpec(path.stem, shape, dtype.name)
        if start.tell() + spec.nbytes != member.file_size:
            raise damaged(path, f"its size does not fit {spec}")
    if fortran_order or not dtype.isnative:
        return _Unpacked(spec, path, _rewrite_in_c_order)
    if member.compress_type != zipfile.ZIP_STORED:
        return _Unpacked(spec, path, _decompress)
    return _InPlace(spec, source, member)


class _InPlace(FileArray):
    def __init__(self, spec: ArraySpec, source: SourceFile, member: zipfile.ZipInfo) -> None:
        path = source.path
        with open(path, "rb") as file:
            file.seek(member.header_offset)
            self._start = file.tell() + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size)))
        if self._start + member.file_size > path.stat().st_size:
            raise damaged(path, "it ends within its array")
        super().__init__(spec, source, self._start + member.file_size - spec.nbytes)
        self._member, self._checked, self._lock = member, False, threading.Lock()

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        with self._lock:
            if (
                not self._checked
                and file_crc32(self.file.path, self._start, self._member.file_size) != self._member.CRC
            ):
                raise damaged(self.file.path, "bad CRC-32")
            self._checked = True
        return super().block(rows, columns)


class _Unpacked(Stored):
    """An array that cannot be mapped where it lies, and is first unpacked into a temporary file."""

    _thread = threading.local()

    def __init__(self, spec: ArraySpec, path: Path, unpack: Callable[[IO[bytes], IO[bytes]], None]) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._path, self._unpack = path, unpack

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        if not hasattr(self._thread, "recent"):
            # A thread works on one weight at a time, and a quantised weight is three arrays.
            self._thread.recent = lru_cache(maxsize=3)(lambda unpack: unpack())
        scratch = self._thread.recent(self._to_scratch)
        return map_rows(scratch, scratch.tell() - self.nbytes, self, rows)[:, columns]

    def _to_scratch(self) -> IO[bytes]:
        scratch = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the cache lets go of it)
        with open_archive(self._path) as archive, archive.open(archive.infolist()[0]) as stream:
            self._unpack(stream, scratch)
        scratch.flush()
        return scratch


def _decompress(stream: IO[bytes], scratch: IO[bytes]) -> None:
    shutil.copyfileobj(stream, scratch, 2**20)


def _rewrite_in_c_order(stream: IO[bytes], scratch: IO[bytes]) -> None:
    array = np.lib.format.read_array(stream, allow_pickle=False)
    scratch.write(array.astype(array.dtype.name, order="C").data)
