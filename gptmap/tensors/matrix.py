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

from gptmap.formats.stored import MemoryArray, Stored
from gptmap.tensors.pieces import Piece, copy_pieces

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
            memory = np.empty(max(row_bytes, min(height * row_bytes, SMALL_BAND_BYTES)), np.uint8)
        step = memory.nbytes // row_bytes
        buffer = np.ndarray((step, width), dtype, memory.data)
        for top in range(0, height, step):
            band = buffer[: height - top]
            self.copy_to(band, top, 0)
            yield band

    def built(self) -> Matrix:
        """The same matrix, ready for many reads."""
        return self

    def lies_along(self, axis: int) -> bool:
        """Whether its rows (axis 0) or its columns (axis 1) are known to be rows of its source."""
        return False

    def seams(self, axis: int) -> Sequence[int]:
        """The rows or columns, in order, at which one of its parts ends and the next begins."""
        return ()

    def _collect(self, pieces: list[Piece], out: np.ndarray, top: int, left: int) -> None:
        """Fill `out` now, or add the pieces that will."""
        self.copy_to(out, top, left)


class _Arranged(Matrix):
    """A matrix that computes nothing: it only says which stored values go where."""

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        pieces: list[Piece] = []
        self._collect(pieces, out, top, left)
        copy_pieces(pieces)

    @abstractmethod
    def _collect(self, pieces: list[Piece], out: np.ndarray, top: int, left: int) -> None: ...


class Leaf(_Arranged):
    def __init__(self, stored: Stored) -> None:
        self.stored, self.shape = stored, stored.flat_shape

    def _collect(self, pieces: list[Piece], out: np.ndarray, top: int, left: int) -> None:
        pieces.append(Piece(self.stored, top, left, out))

    def lies_along(self, axis: int) -> bool:
        return axis == (1 if self.stored.is_column_major else 0)


def from_array(name: str, array: np.ndarray) -> Matrix:
    return Leaf(MemoryArray(name, array))


class Full(Matrix):
    def __init__(self, shape: tuple[int, int], value: float = 0) -> None:
        self.shape, self.value = shape, value

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        out[...] = self.value

    def lies_along(self, axis: int) -> bool:
        return True


class Deferred(_Arranged):
    """A matrix that is built at each read, so that a plan stays small and reads no weights."""

    def __init__(self, shape: tuple[int, int], build: Callable[[], Matrix]) -> None:
        self.shape, self.build = shape, build

    def built(self) -> Matrix:
        return self.build().built()

    def _collect(self, pieces: list[Piece], out: np.ndarray, top: int, left: int) -> None:
        self.build()._collect(pieces, out, top, left)

    def lies_along(self, axis: int) -> bool:
        return self.build().lies_along(axis)

    def seams(self, axis: int) -> Sequence[int]:
        return self.build().seams(axis)


class _Transposed(_Arranged):
    def __init__(self, inner: Matrix) -> None:
        self.inner, self.shape = inner, (inner.shape[1], inner.shape[0])

    def _collect(self, pieces: list[Piece], out: np.ndarray, top: int, left: int) -> None:
        self.inner._collect(pieces, out.T, left, top)

    def lies_along(self, axis: int) -> bool:
        return self.inner.lies_along(1 - axis)

    def seams(self, axis: int) -> Sequence[int]:
        return self.inner.seams(1 - axis)


class _Window(_Arranged):
    def __init__(self, inner: Matrix, top: int, left: int, shape: tuple[int, int]) -> None:
        self.inner, self.top, self.left, self.shape = inner, top, left, shape

    def _collect(self, pieces: list[Piece], out: np.ndarray, top: int, left: int) -> None:
        self.inner._collect(pieces, out, self.top + top, self.left + left)

    def lies_along(self, axis: int) -> bool:
        return self.inner.lies_along(axis)

    def seams(self, axis: int) -> Sequence[int]:
        start = self.left if axis else self.top
        return [seam - start for seam in self.inner.seams(axis) if 0 < seam - start < self.shape[axis]]


class _Stack(_Arranged):
    def __init__(self, parts: Sequence[Matrix]) -> None:
        self.parts = parts
        self.starts = list(accumulate((part.shape[0] for part in parts), initial=0))
        self.shape = self.starts[-1], parts[0].shape[1]

    def _collect(self, pieces: list[Piece], out: np.ndarray, top: int, left: int) -> None:
        while len(out):
            index = bisect_right(self.starts, top) - 1
            count = self.starts[index + 1] - top
            self.parts[index]._collect(pieces, out[:count], top - self.starts[index], left)
            out, top = out[count:], top + count

    # These are hints, for which the first part stands for all: the others are its like, or padding.
    def lies_along(self, axis: int) -> bool:
        return self.parts[0].lies_along(axis)

    def seams(self, axis: int) -> Sequence[int]:
        return self.parts[0].seams(1) if axis else self.starts[1:-1]


def concat(parts: Sequence[Matrix], axis: int = 0) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    return _Stack([part.T for part in parts]).T if axis else _Stack(parts)


def same_values(first: Matrix, second: Matrix) -> bool:
    pairs = zip(first.bands("float32"), second.bands("float32"))
    return first.shape == second.shape and all(np.array_equal(a, b) for a, b in pairs)
