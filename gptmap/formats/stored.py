"""Arrays that are read a block at a time, wherever they lie."""

from __future__ import annotations

import io
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Callable

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.checksum import CheckedRange
from gptmap.formats.diagnosis import damaged
from gptmap.formats.source_file import SourceFile, read_ahead, read_at, read_runs

FLOATS = ("float16", "bfloat16", "float32", "float64")
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # numpy has none, and this one cannot be mistaken for integers
ALL = slice(None)
BLOCK_ELEMENTS = 2**21
TILE_BYTES = 2**19  # stays in a core's own cache
LARGEST_TILE_BYTES = 2**23

Visit = Callable[[int, np.ndarray], None]  # takes the number of rows before a tile, and the tile


@dataclass(frozen=True)
class ArraySpec:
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


class Stored(ArraySpec, ABC):
    """An array whose values have not been read yet."""

    is_column_major = False  # whether columns are cheaper to read than rows

    @abstractmethod
    def block(self, rows: slice, columns: slice) -> np.ndarray:
        """Part of the flattened array, possibly a view of the original. bfloat16 comes as float32."""

    def read(self) -> np.ndarray:
        return self.block(ALL, ALL).reshape(self.shape)

    def scan(self, rows: range, columns: range, visit: Visit, least_rows: int = 1) -> None:
        """Show a block to `visit`, some rows at a time: a multiple of `least_rows`, if memory allows.

        A tile is valid only during the call, and bfloat16 may come as `BFLOAT16`.
        """
        step = least_rows * max(1, BLOCK_ELEMENTS // (least_rows * max(1, self.flat_shape[1])))
        for done in range(0, len(rows), step):
            part = rows[done : done + step]
            visit(done, self.block(slice(part.start, part.stop), slice(columns.start, columns.stop)))


class MemoryArray(Stored):
    def __init__(self, name: str, array: np.ndarray) -> None:
        super().__init__(name, array.shape, array.dtype.name)
        self._array = array

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._array.reshape(self.flat_shape)[rows, columns]


class FileArray(Stored):
    """C-order bytes at an offset in a file. They are read and never mapped, so a truncation is only an error.

    `checked` is a range round them that has a CRC, such as a zip member. Several arrays may share one.
    """

    def __init__(self, spec: ArraySpec, file: SourceFile, offset: int = 0, checked: CheckedRange | None = None) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self.file, self.offset, self.checked = file, offset, checked
        self._is_announced = False

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        row_range, column_range = range(self.flat_shape[0])[rows], range(self.flat_shape[1])[columns]
        out = np.empty((len(row_range), len(column_range)), "float32" if self.dtype == "bfloat16" else self.dtype)

        def keep(done: int, tile: np.ndarray) -> None:
            out[done : done + len(tile)] = widen_bfloat16(tile) if tile.dtype == BFLOAT16 else tile

        self._scan_file(row_range, column_range, keep)
        return out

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
        dtype, width = array_dtype(self.dtype), self.flat_shape[1]
        row_bytes, run_bytes = width * dtype.itemsize, len(columns) * dtype.itemsize
        feeds_checksum = self.checked and self.checked.awaits(self.offset + rows.stop * row_bytes)
        reads_whole_rows = feeds_checksum or not self.file.is_worth_skipping(row_bytes - run_bytes)
        tile_width = width if reads_whole_rows else len(columns)
        step = _tile_height(tile_width * dtype.itemsize, least_rows)
        memory = np.empty((min(step, len(rows)), tile_width * dtype.itemsize), np.uint8)
        with self.file.open() as file:
            for done in range(0, len(rows), step):
                tile, start = memory[: len(rows) - done], self.offset + rows[done] * row_bytes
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
