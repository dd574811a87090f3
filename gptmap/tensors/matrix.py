"""Lazy matrices. Slicing, joining and transposing them is free; values move once, when a band is read.

>>> from gptmap.formats.stored import MemoryArray
>>> x = Leaf(MemoryArray("x", np.arange(6.0).reshape(2, 3)))
>>> concat([x.T[1:, :], Full((1, 2), 9)]).read("float32").tolist()
[[1.0, 4.0], [2.0, 5.0], [9.0, 9.0]]
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from itertools import accumulate
from typing import Callable, Iterator, Sequence

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.stored import MemoryArray, Stored
from gptmap.tensors.kernels import TRANSPOSE_TILE, copy_checked

READ_ELEMENTS = 2**22
SMALL_BAND_BYTES = 2**22


class Matrix(ABC):
    shape: tuple[int, int]

    @abstractmethod
    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        """Fill `out` with the block that starts here, cast to its dtype and checked."""

    @property
    def T(self) -> Matrix:
        return _Transposed(self)

    def __getitem__(self, block: tuple[slice, slice]) -> Matrix:
        rows, columns = (range(size)[part] for size, part in zip(self.shape, block))
        return _Window(self, rows.start, columns.start, (len(rows), len(columns)))

    def read(self, dtype: str) -> np.ndarray:
        out = np.empty(self.shape, dtype)
        self.copy_to(out, 0, 0)
        return out

    def bands(self, dtype: str, memory: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Whole rows, top to bottom, as many at a time as fit the memory. Each band is overwritten by the next."""
        height, width = self.shape
        row_bytes = width * np.dtype(dtype).itemsize
        if memory is None or memory.nbytes < row_bytes:
            memory = np.empty(max(row_bytes, SMALL_BAND_BYTES), np.uint8)
        step = memory.nbytes // row_bytes
        buffer = np.ndarray((step, width), dtype, memory.data)
        for top in range(0, height, step):
            band = buffer[: height - top]
            self.copy_to(band, top, 0)
            yield band


class Leaf(Matrix):
    def __init__(self, stored: Stored) -> None:
        self.stored, self.shape = stored, stored.flat_shape

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        height, width = out.shape
        step = max(TRANSPOSE_TILE[0], READ_ELEMENTS // self.shape[1])
        for start in range(0, height, step):
            stop = min(start + step, height)
            values = self.stored.block(slice(top + start, top + stop), slice(left, left + width))
            if not copy_checked(values, out[start:stop]):
                raise _bad_value(self.stored.name, values, out.dtype.name)


def _bad_value(name: str, values: np.ndarray, dtype: str) -> GptmapError:
    if not np.isfinite(values).all():
        kind = "NaN" if np.isnan(values).any() else "infinity"
        return GptmapError(f"{name} holds {kind}. The training run may have diverged: use an earlier checkpoint.")
    largest = np.abs(values).max()
    way_out = "\nUse --dtype float32." if largest <= np.finfo(np.float32).max else ""
    return GptmapError(f"{name} holds a value of size {largest:g}, beyond the range of {dtype}.{way_out}")


def from_array(name: str, array: np.ndarray) -> Matrix:
    return Leaf(MemoryArray(name, array))


class Full(Matrix):
    def __init__(self, shape: tuple[int, int], value: float = 0) -> None:
        self.shape, self.value = shape, value

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        out[...] = self.value


class Deferred(Matrix):
    """A matrix that is built at each read, so that a plan stays small and reads no weights."""

    def __init__(self, shape: tuple[int, int], build: Callable[[], Matrix]) -> None:
        self.shape, self.build = shape, build

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        self.build().copy_to(out, top, left)


class _Transposed(Matrix):
    def __init__(self, inner: Matrix) -> None:
        self.inner, self.shape = inner, (inner.shape[1], inner.shape[0])

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        self.inner.copy_to(out.T, left, top)


class _Window(Matrix):
    def __init__(self, inner: Matrix, top: int, left: int, shape: tuple[int, int]) -> None:
        self.inner, self.top, self.left, self.shape = inner, top, left, shape

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        self.inner.copy_to(out, self.top + top, self.left + left)


class _Stack(Matrix):
    def __init__(self, parts: Sequence[Matrix]) -> None:
        self.parts = parts
        self.starts = list(accumulate((part.shape[0] for part in parts), initial=0))
        self.shape = self.starts[-1], parts[0].shape[1]

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        while len(out):
            index = bisect_right(self.starts, top) - 1
            count = self.starts[index + 1] - top
            self.parts[index].copy_to(out[:count], top - self.starts[index], left)
            out, top = out[count:], top + count


def concat(parts: Sequence[Matrix], axis: int = 0) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    return _Stack([part.T for part in parts]).T if axis else _Stack(parts)


def same_values(first: Matrix, second: Matrix) -> bool:
    pairs = zip(first.bands("float32"), second.bands("float32"))
    return first.shape == second.shape and all(np.array_equal(a, b) for a, b in pairs)
