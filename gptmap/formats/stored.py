"""Lazy arrays, whose values are read from memory or a file one block at a time, and the base class of output files."""

from __future__ import annotations

import copy
import io
import math
import threading
from abc import ABC, abstractmethod
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, Mapping, Sequence, cast

import numpy as np
from zlib_ng.zlib_ng import crc32

from gptmap.errors import GptmapError
from gptmap.formats.diagnosis import damaged
from gptmap.formats.source_file import SourceFile, read_ahead, read_at, read_runs

if TYPE_CHECKING:
    import torch

CHUNK_BYTES = 2**19

_postponed: ContextVar[set[CheckedRange] | None] = ContextVar("postponed checks", default=None)

FLOATS = ("float16", "bfloat16", "float32", "float64")
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # numpy has none, and this one cannot be mistaken for integers
ALL = slice(None)
BLOCK_ELEMENTS = 2**21
TILE_BYTES = 2**21  # stays in the cache; with smaller ones, threads wait for each other's turns in Python
LARGEST_TILE_BYTES = 2**23

Visit = Callable[[int, np.ndarray], None]  # takes the number of rows before a tile, and the tile


def file_crc32(path: Path, offset: int, size: int) -> int | None:
    """Compute the checksum of part of a file, or return None if the file ends too soon."""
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
    """A range of a file's bytes that must have a given CRC, as a zip member must.

    The CRC is checked once, and only if some of the bytes are used.
    """

    def __init__(self, file: SourceFile, start: int, size: int, crc: int) -> None:
        self._file = file
        self._end = start + size
        self._expected = crc
        self._position = start
        self._checksum = 0  # of the bytes before that position
        self._lock = threading.Lock()

    def require(self) -> None:
        """Check the CRC. Inside the context `postponed_checks`, the check waits until that context ends."""
        postponed = _postponed.get()
        if postponed is None:
            self.check()
        else:
            postponed.add(self)

    def awaits(self, end: int) -> bool:
        """Whether some bytes before the file offset `end` still have to be checksummed."""
        return self._position < end

    def feed(self, file: io.RawIOBase, start: int, data: memoryview) -> None:
        """Add bytes that have just been read to the checksum. Any earlier bytes that were skipped are read first."""
        with self._lock:
            self._catch_up(file, start)
            fresh = data[self._position - start : self._end - start]
            self._checksum = crc32(fresh, self._checksum)
            self._position = self._position + len(fresh)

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
            self._checksum = checksum
            self._position = end


class PostponedChecks:
    """A set of CRC checks that are put off until `finish`, so that each file is read only once.

    No value that was read may be trusted before `finish` has returned.
    """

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
    """Return a context that delays this thread's CRC checks until the context ends."""
    checks = PostponedChecks()
    with checks.collecting():
        yield
    checks.finish()


@dataclass(frozen=True)
class ArraySpec:
    """The name, shape and dtype of an array."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * storage_dtype(self.dtype).itemsize

    @property
    def flat_shape(self) -> tuple[int, int]:
        """The shape as a matrix: the last axis gives the columns, and all others the rows."""
        return math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


def storage_dtype(name: str) -> np.dtype:
    return np.dtype("uint16" if name == "bfloat16" else name)


def array_dtype(name: str) -> np.dtype:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


class LazyArray(ArraySpec, ABC):
    """An array whose values have not been read yet."""

    is_column_major = False  # whether columns are cheaper to read than rows

    @abstractmethod
    def block(self, rows: slice, columns: slice) -> np.ndarray:
        """Read some rows and columns of the array, seen as a matrix.

        The result may be a view of the original. bfloat16 values are returned as float32.
        """

    def read(self) -> np.ndarray:
        return self.block(ALL, ALL).reshape(self.shape)

    def reshaped(self, shape: tuple[int, int]) -> LazyArray:
        """Return a view of the array with a wider shape, like `numpy.reshape`."""
        return _ReshapedArray(self, shape)

    def read_rows_into(self, out: np.ndarray, top: int) -> bool:
        """Read rows directly into `out`, starting at row `top`. Return False, without reading, if a cast is needed."""
        return False

    def scan(self, rows: range, columns: range, visit: Visit, least_rows: int = 1) -> None:
        """Read part of the array in blocks of a few rows, and call `visit` with each block.

        A block's height is a multiple of `least_rows` if memory allows, and its values are valid only during the call.
        numpy has no bfloat16, so such values may come with the dtype `BFLOAT16`.
        """
        step = least_rows * max(1, BLOCK_ELEMENTS // (least_rows * max(1, self.flat_shape[1])))
        for done in range(0, len(rows), step):
            part = rows[done : done + step]
            visit(done, self.block(slice(part.start, part.stop), slice(columns.start, columns.stop)))


class _ReshapedArray(LazyArray):
    def __init__(self, inner: LazyArray, shape: tuple[int, int]) -> None:
        super().__init__(inner.name, shape, inner.dtype)
        self._inner = inner

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        wanted = range(self.shape[0])[rows]
        count = self.shape[1] // self._inner.flat_shape[1]
        values = self._inner.block(slice(wanted.start * count, wanted.stop * count), ALL)
        return values.reshape(len(wanted), self.shape[1])[:, columns]


class MemoryArray(LazyArray):
    """A numpy array with the interface of a lazy one."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        super().__init__(name, array.shape, array.dtype.name)
        self._array = array

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._array.reshape(self.flat_shape)[rows, columns]


class FileArray(LazyArray):
    """An array that is stored in C order at an offset in a file.

    The file is never memory-mapped, so a truncated file gives an error and not a crash. `checked` is a larger part of
    the file that has a CRC, such as a zip member. Several arrays may share one.
    """

    def __init__(self, spec: ArraySpec, file: SourceFile, offset: int = 0, checked: CheckedRange | None = None) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self.file = file
        self.offset = offset
        self.checked = checked
        self._is_announced = False

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        row_range = range(self.flat_shape[0])[rows]
        column_range = range(self.flat_shape[1])[columns]
        out = np.empty((len(row_range), len(column_range)), "float32" if self.dtype == "bfloat16" else self.dtype)

        def keep(done: int, tile: np.ndarray) -> None:
            out[done : done + len(tile)] = widen_bfloat16(tile) if tile.dtype == BFLOAT16 else tile

        if not self._read_straight_into(out, row_range.start):
            self._scan_file(row_range, column_range, keep)
        return out

    def read_rows_into(self, out: np.ndarray, top: int) -> bool:
        return type(self).block is FileArray.block and self._read_straight_into(out, top)

    def _read_straight_into(self, out: np.ndarray, top: int) -> bool:
        if not (
            out.size and out.flags.c_contiguous and (out.dtype.name, out.shape[1]) == (self.dtype, self.flat_shape[1])
        ):
            return False
        if self.checked:
            self.checked.require()
        with self.file.open() as file:
            self._read_rows(file, self.offset + top * out.shape[1] * out.itemsize, out.view(np.uint8))
        return True

    def scan(self, rows: range, columns: range, visit: Visit, least_rows: int = 1) -> None:
        if type(self).block is FileArray.block:
            self._scan_file(rows, columns, visit, least_rows)
        else:  # what a subclass does to a block must not be skipped
            super().scan(rows, columns, visit, least_rows)

    def _scan_file(self, rows: range, columns: range, visit: Visit, least_rows: int = 1) -> None:
        if not rows or not columns:
            return
        if self.checked:
            self.checked.require()
        dtype = array_dtype(self.dtype)
        width = self.flat_shape[1]
        row_bytes = width * dtype.itemsize
        run_bytes = len(columns) * dtype.itemsize
        feeds_checksum = self.checked and self.checked.awaits(self.offset + rows.stop * row_bytes)
        reads_whole_rows = feeds_checksum or not self.file.is_worth_skipping(row_bytes - run_bytes)
        tile_width = width if reads_whole_rows else len(columns)
        step = _tile_height(tile_width * dtype.itemsize, least_rows)
        memory = np.empty((min(step, len(rows)), tile_width * dtype.itemsize), np.uint8)
        with self.file.open() as file:
            for done in range(0, len(rows), step):
                tile = memory[: len(rows) - done]
                start = self.offset + rows[done] * row_bytes
                if reads_whole_rows:
                    self._read_rows(file, start, tile)
                    visit(done, tile.view(dtype)[:, columns.start : columns.stop])
                else:
                    self._read_runs(file, start + columns.start * dtype.itemsize, row_bytes, tile)
                    visit(done, tile.view(dtype))

    def _read_rows(self, file: io.RawIOBase, start: int, tile: np.ndarray) -> None:
        data = tile.data.cast("B")
        if not read_at(file, start, data):
            raise self._truncated()
        if self.checked:
            self.checked.feed(file, start, data)

    def _read_runs(self, file: io.RawIOBase, start: int, stride: int, tile: np.ndarray) -> None:
        if not self._is_announced:  # a system reads ahead of its own accord only where nothing is skipped
            self._is_announced = True
            read_ahead(file, self.offset, self.nbytes)
        if not read_runs(file, start, stride, tile):
            raise self._truncated()

    def _truncated(self) -> GptmapError:
        return damaged(self.file.path, f"it ends within {self.name}")


def _tile_height(row_bytes: int, least_rows: int) -> int:
    wanted = least_rows * max(1, TILE_BYTES // (least_rows * row_bytes))
    return max(1, min(wanted, LARGEST_TILE_BYTES // row_bytes))


def widen_bfloat16(values: np.ndarray) -> np.ndarray:
    return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


class TorchArray(LazyArray):
    """A torch tensor with the interface of a lazy array."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name, tuple(tensor.shape), str(tensor.dtype).replace("torch.", ""))
        self.tensor = tensor.detach()

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        if self.tensor.is_meta or self.tensor.is_sparse:
            raise GptmapError(f"{self.name} is a meta or sparse tensor. Load the model's weights as dense tensors.")
        values = self.tensor.reshape(self.flat_shape)[rows, columns].cpu().resolve_neg()
        return (values.float() if self.dtype == "bfloat16" else values).numpy()


def as_stored(name: str, value: object) -> LazyArray | None:
    """Give a torch tensor, a numpy array or a stored array the common interface `LazyArray`.

    Return None if the value is not a tensor.
    """
    if isinstance(value, LazyArray):
        renamed = copy.copy(value)
        object.__setattr__(renamed, "name", name)  # frozen, and each subclass has a constructor of its own
        return renamed
    if isinstance(value, np.ndarray):
        return MemoryArray(name, value)
    return TorchArray(name, cast("torch.Tensor", value)) if hasattr(value, "detach") else None


class Container:
    """An output file in which each array has a fixed offset, so that threads can write them in any order.

    The arrays follow one another after `header_bytes`. This base class is a file without a header.
    """

    def __init__(self, name: str, arrays: Sequence[ArraySpec], header_bytes: int = 0) -> None:
        self.name = name
        self.arrays = arrays
        *starts, self.end = accumulate((spec.nbytes for spec in arrays), initial=header_bytes)
        self.offsets = dict(zip((spec.name for spec in arrays), starts))

    def seal(self, path: Path, checksums: Mapping[str, int]) -> Path:
        """Write the format's headers around the arrays, and return the file's path. It is safe to call this twice."""
        return path

    def frame(self, path: Path, header: bytes, trailer: bytes = b"") -> Path:
        with open(path, "r+b") as file:
            file.write(header)
            file.seek(self.end)
            file.write(trailer)
        return path
