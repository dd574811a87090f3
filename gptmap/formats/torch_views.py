"""A torch file's tensors, which are views of its storages, as arrays that are read a block at a time."""

from __future__ import annotations

import io
import math
from typing import Iterator, NamedTuple

import numpy as np

from gptmap.formats.diagnosis import damaged
from gptmap.formats.source_file import read_at
from gptmap.formats.stored import ArraySpec, FileArray, Stored, Visit, storage_dtype, widen_bfloat16
from gptmap.formats.torch_archive import Saved, StorageBytes
from gptmap.formats.torch_pickle import View

WINDOW_BYTES = 2**20  # the most that one read takes of a storage whose values must be picked out
TRANSPOSED_BLOCK_ELEMENTS = 2**22


class _Axis(NamedTuple):
    size: int
    stride: int  # in bytes


def lazy_tensor(name: str, view: View, saved: Saved) -> Stored:
    spec, storage = ArraySpec(name, view.shape, view.dtype), saved.storages[view.storage.key]
    item_bytes, stored_item_bytes = (storage_dtype(dtype).itemsize for dtype in (view.dtype, view.storage.dtype))
    axes = [_Axis(size, stride * item_bytes) for size, stride in zip(view.shape, view.strides)]
    begin = view.storage.start * stored_item_bytes + view.offset * item_bytes
    end = min(storage.size, (view.storage.start + view.storage.count) * stored_item_bytes)
    is_empty = 0 in view.shape
    if not is_empty and begin + _reach(axes) + item_bytes > end:
        raise damaged(storage.file.path, f"the tensor {name} leaves its storage")

    start = storage.start + begin
    if not (is_empty or saved.big_endian or view.negated or view.conjugated):
        if _is_contiguous(axes, item_bytes):
            return FileArray(spec, storage.file, start, storage.checked)
        if len(axes) == 2 and _is_contiguous(axes[::-1], item_bytes):
            as_stored = ArraySpec(name, view.shape[::-1], view.dtype)
            return _Transposed(spec, FileArray(as_stored, storage.file, start, storage.checked))
    return _Strided(spec, view, storage, start, axes, saved.big_endian)


def _reach(axes: list[_Axis]) -> int:
    """From the first element to the last, in bytes."""
    return sum((axis.size - 1) * axis.stride for axis in axes)


def _is_contiguous(axes: list[_Axis], item_bytes: int) -> bool:
    expected = item_bytes
    for axis in reversed(axes):
        if axis.size > 1 and axis.stride != expected:
            return False
        expected *= axis.size
    return True


class _Transposed(Stored):
    is_column_major = True

    def __init__(self, spec: ArraySpec, stored: Stored) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._stored = stored

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._stored.block(columns, rows).T

    def scan(self, rows: range, columns: range, visit: Visit, least_rows: int = 1) -> None:
        """In tall blocks, since a block's height is the length of each read."""
        times = max(1, TRANSPOSED_BLOCK_ELEMENTS // (least_rows * max(1, len(columns))))
        super().scan(rows, columns, visit, least_rows * times)


class _Strided(Stored):
    """Any view at all. It takes the memory of the block that is asked for, and of one window."""

    def __init__(
        self, spec: ArraySpec, view: View, storage: StorageBytes, start: int, axes: list[_Axis], big_endian: bool
    ) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._view, self._storage, self._start = view, storage, start
        self._row_axes = [axis for axis in axes[:-1] if axis.size != 1] or [_Axis(1, 0)]
        self._column_stride = axes[-1].stride if axes else 0
        self._file_dtype = storage_dtype(spec.dtype).newbyteorder(">" if big_endian else "<")

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        wanted_rows, wanted_columns = (range(size)[part] for size, part in zip(self.flat_shape, (rows, columns)))
        values = np.empty((len(wanted_rows), len(wanted_columns)), storage_dtype(self.dtype))
        if values.size:
            self._fill(values, wanted_rows.start, wanted_columns.start)
        if self.dtype == "bfloat16":
            values = widen_bfloat16(values)
        if self._view.conjugated and values.dtype.kind == "c":
            values = values.conj()
        return -values if self._view.negated and self.dtype != "bool" else values

    def _fill(self, values: np.ndarray, top: int, left: int) -> None:
        height, width = values.shape
        if self._storage.checked:
            self._storage.checked.require()
        with self._storage.file.open() as stream:
            for offset, row_axes in _boxes(self._row_axes, top, top + height):
                count = math.prod(axis.size for axis in row_axes)
                axes = [axis for axis in row_axes if axis.size != 1] + [_Axis(width, self._column_stride)]
                box, values = values[:count].reshape([axis.size for axis in axes]), values[count:]
                self._gather(stream, box, self._start + offset + left * self._column_stride, axes)

    def _gather(self, stream: io.RawIOBase, out: np.ndarray, begin: int, axes: list[_Axis]) -> None:
        """Halve the box along the axis that reaches furthest, until a window holds it."""
        span = _reach(axes) + out.itemsize
        if span <= WINDOW_BYTES:
            window = np.empty(span, np.uint8).data
            if not read_at(stream, begin, window):
                raise damaged(self._storage.file.path, f"it ends within {self.name}")
            strides = [axis.stride if axis.size > 1 else 0 for axis in axes]
            out[...] = np.ndarray(out.shape, self._file_dtype, window, strides=strides)
            return
        index = max(range(len(axes)), key=lambda index: _reach([axes[index]]))
        size, stride = axes[index]
        for start, part in zip((0, size // 2), np.split(out, [size // 2], index)):
            part_axes = [_Axis(length, axis.stride) for length, axis in zip(part.shape, axes)]
            self._gather(stream, part, begin + start * stride, part_axes)


def _boxes(axes: list[_Axis], start: int, stop: int) -> Iterator[tuple[int, list[_Axis]]]:
    """Cut a range of rows, counted through all these axes, into rectangular boxes. Each comes with its offset."""
    outer, *inner = axes
    rows_inside = math.prod(axis.size for axis in inner)
    while start < stop:
        index, within = divmod(start, rows_inside)
        whole = 0 if within else (stop - start) // rows_inside
        if whole:
            yield index * outer.stride, [_Axis(whole, outer.stride), *inner]
            start += whole * rows_inside
        else:
            count = min(stop - start, rows_inside - within)
            for offset, box in _boxes(inner, within, within + count):
                yield index * outer.stride + offset, box
            start += count
