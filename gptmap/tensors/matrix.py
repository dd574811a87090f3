"""Lazy matrices. Slicing, joining or transposing one only makes a view, and values move when they are read.

>>> x = from_array("x", np.arange(6.0).reshape(2, 3))
>>> concat([x.T[1:, :], ConstantMatrix((1, 2), 9)]).read("float32").tolist()
[[1.0, 4.0], [2.0, 5.0], [9.0, 9.0]]
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np

from gptmap.compiled import library
from gptmap.formats.stored import LazyArray, MemoryArray
from gptmap.tensors.kernels import copy_or_refuse, is_tolerant

TRANSPOSED_ROWS = 64  # a tile's height is the length of each run that it writes
TALLEST_ROWS = 512  # also what numpy needs, whose calls cost more than the kernel's
NARROW_COLUMNS = 2**10  # narrower pieces get taller tiles, so that the work outweighs the call
NEAR_COLUMNS = 2**10

SMALL_BAND_BYTES = 2**22

CACHED_BAND_BYTES = 2**22
LONG_ROW_BYTES = 2**12


class BlockCopy(NamedTuple):
    """A request to read one block of an array into `out`. The block starts at row `top` and column `left`."""

    stored: LazyArray
    top: int
    left: int
    out: np.ndarray

    @property
    def right(self) -> int:
        return self.left + int(self.out.shape[1])


def copy_pieces(pieces: Sequence[BlockCopy]) -> None:
    """Carry out pending reads of blocks. Blocks that are close together in a file are read in one call."""
    same_rows = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: (piece.top, piece.left)):  # a checksum is fed in the file's order
        if piece.out.size:
            same_rows[id(piece.stored), piece.top, len(piece.out)].append(piece)
    for group in same_rows.values():
        for neighbours in _neighbours(group):
            _copy_together(neighbours)


def _neighbours(pieces: Sequence[BlockCopy]) -> Iterator[Sequence[BlockCopy]]:
    first = 0
    for index in range(1, len(pieces)):
        if pieces[index].left - pieces[index - 1].right > NEAR_COLUMNS:
            yield pieces[first:index]
            first = index
    yield pieces[first:]


def _copy_together(pieces: Sequence[BlockCopy]) -> None:
    stored, top, left, out = pieces[0]
    if len(pieces) == 1 and is_tolerant() and stored.read_rows_into(out, top):
        return
    columns = range(left, max(piece.right for piece in pieces))
    short_rows = TRANSPOSED_ROWS if library.kernel else TALLEST_ROWS
    least_rows = 1 if out.strides[1] == out.itemsize else short_rows
    if len(pieces) > 1:
        narrowness = NARROW_COLUMNS * len(pieces) // len(columns)
        least_rows = min(short_rows * max(1, narrowness), TALLEST_ROWS)

    def copy(done: int, tile: np.ndarray) -> None:
        for piece in pieces:
            values = tile[:, piece.left - left : piece.right - left]
            copy_or_refuse(stored.name, values, piece.out[done : done + len(tile)])

    stored.scan(range(top, top + len(out)), columns, copy, least_rows)


class Matrix(ABC):
    """A matrix whose values are read or computed only when they are needed."""

    shape: tuple[int, int]

    @abstractmethod
    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        """Fill `out` with the block that starts at (top, left), cast to `out`'s dtype.

        Refuse values that are not finite.
        """

    @property
    def T(self) -> Matrix:
        return _TransposedMatrix(self)

    def __getitem__(self, block: tuple[slice, slice]) -> Matrix:
        rows, columns = (range(size)[part] for size, part in zip(self.shape, block))
        return _MatrixWindow(self, rows.start, columns.start, (len(rows), len(columns)))

    def read(self, dtype: str) -> np.ndarray:
        out = np.empty(self.shape, dtype)
        self.copy_to(out, 0, 0)
        return out

    def bands(self, dtype: str, memory: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Yield the matrix from top to bottom, a few whole rows at a time.

        Each array reuses the previous one's memory.
        """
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
        """Return a version of the matrix that is cheap to read many times. Most matrices return themselves."""
        return self

    def is_stored_along(self, axis: int) -> bool:
        """Whether the matrix's rows (axis 0) or columns (axis 1) are contiguous in its file or in memory."""
        return False

    def part_boundaries(self, axis: int) -> Sequence[int]:
        """If this matrix is a concatenation along the axis, return the indices at which its parts meet, in order."""
        return ()

    def _collect(self, pieces: list[BlockCopy], out: np.ndarray, top: int, left: int) -> None:
        """List in `pieces` the blocks that must be read to fill `out`, so that neighbouring reads can be merged.

        A matrix that computes its values needs no reads, and fills `out` immediately.
        """
        self.copy_to(out, top, left)


class _ArrangedMatrix(Matrix):
    """A matrix that only rearranges stored values, and computes nothing."""

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        pieces: list[BlockCopy] = []
        self._collect(pieces, out, top, left)
        copy_pieces(pieces)

    @abstractmethod
    def _collect(self, pieces: list[BlockCopy], out: np.ndarray, top: int, left: int) -> None: ...


class ArrayMatrix(_ArrangedMatrix):
    """A matrix whose values come from an array in a file or in memory."""

    def __init__(self, stored: LazyArray) -> None:
        self.stored = stored
        self.shape = stored.flat_shape

    def _collect(self, pieces: list[BlockCopy], out: np.ndarray, top: int, left: int) -> None:
        pieces.append(BlockCopy(self.stored, top, left, out))

    def is_stored_along(self, axis: int) -> bool:
        return axis == (1 if self.stored.is_column_major else 0)


def from_array(name: str, array: np.ndarray) -> Matrix:
    return ArrayMatrix(MemoryArray(name, array))


class ConstantMatrix(Matrix):
    """A matrix in which every element has the same value."""

    def __init__(self, shape: tuple[int, int], value: float = 0) -> None:
        self.shape = shape
        self.value = value

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        out[...] = self.value

    def is_stored_along(self, axis: int) -> bool:
        return True


class DeferredMatrix(_ArrangedMatrix):
    """A matrix that a function builds each time it is read, so that creating it is cheap and reads no weights."""

    def __init__(self, shape: tuple[int, int], build: Callable[[], Matrix]) -> None:
        self.shape = shape
        self.build = build

    def built(self) -> Matrix:
        return self.build().built()

    def _collect(self, pieces: list[BlockCopy], out: np.ndarray, top: int, left: int) -> None:
        self.build()._collect(pieces, out, top, left)

    def is_stored_along(self, axis: int) -> bool:
        return self.build().is_stored_along(axis)

    def part_boundaries(self, axis: int) -> Sequence[int]:
        return self.build().part_boundaries(axis)


class _TransposedMatrix(_ArrangedMatrix):
    def __init__(self, inner: Matrix) -> None:
        self.inner = inner
        self.shape = (inner.shape[1], inner.shape[0])

    def _collect(self, pieces: list[BlockCopy], out: np.ndarray, top: int, left: int) -> None:
        self.inner._collect(pieces, out.T, left, top)

    def is_stored_along(self, axis: int) -> bool:
        return self.inner.is_stored_along(1 - axis)

    def part_boundaries(self, axis: int) -> Sequence[int]:
        return self.inner.part_boundaries(1 - axis)


class _MatrixWindow(_ArrangedMatrix):
    def __init__(self, inner: Matrix, top: int, left: int, shape: tuple[int, int]) -> None:
        self.inner = inner
        self.top = top
        self.left = left
        self.shape = shape

    def _collect(self, pieces: list[BlockCopy], out: np.ndarray, top: int, left: int) -> None:
        self.inner._collect(pieces, out, self.top + top, self.left + left)

    def is_stored_along(self, axis: int) -> bool:
        return self.inner.is_stored_along(axis)

    def part_boundaries(self, axis: int) -> Sequence[int]:
        start = self.left if axis else self.top
        return [
            boundary - start for boundary in self.inner.part_boundaries(axis) if 0 < boundary - start < self.shape[axis]
        ]


class _StackedMatrix(_ArrangedMatrix):
    def __init__(self, parts: Sequence[Matrix]) -> None:
        self.parts = parts
        self.starts = list(accumulate((part.shape[0] for part in parts), initial=0))
        self.shape = self.starts[-1], parts[0].shape[1]

    def _collect(self, pieces: list[BlockCopy], out: np.ndarray, top: int, left: int) -> None:
        while len(out):
            index = bisect_right(self.starts, top) - 1
            count = self.starts[index + 1] - top
            self.parts[index]._collect(pieces, out[:count], top - self.starts[index], left)
            out = out[count:]
            top = top + count

    # These are hints, for which the first part stands for all: the others are its like, or padding.
    def is_stored_along(self, axis: int) -> bool:
        return self.parts[0].is_stored_along(axis)

    def part_boundaries(self, axis: int) -> Sequence[int]:
        return self.parts[0].part_boundaries(1) if axis else self.starts[1:-1]


def concat(parts: Sequence[Matrix], axis: int = 0) -> Matrix:
    """Join matrices one below another (axis 0), or side by side (axis 1)."""
    if len(parts) == 1:
        return parts[0]
    return _StackedMatrix([part.T for part in parts]).T if axis else _StackedMatrix(parts)


def same_values(first: Matrix, second: Matrix) -> bool:
    pairs = zip(first.bands("float32"), second.bands("float32"))
    return first.shape == second.shape and all(np.array_equal(a, b) for a, b in pairs)


def band_rows(matrix: Matrix, row_bytes: int, memory_bytes: int) -> list[range]:
    """Divide a matrix's rows into ranges, each of which is read in one go.

    If the stored rows are long and contiguous, a range is small enough to stay in the processor's cache. Otherwise it
    is as large as the memory allows, so that reads from the file are few and long.
    """
    if matrix.is_stored_along(0) and row_bytes >= LONG_ROW_BYTES:
        memory_bytes = min(memory_bytes, CACHED_BAND_BYTES)
    tallest = max(1, memory_bytes // max(1, row_bytes))
    height = matrix.shape[0]
    ends = [*matrix.part_boundaries(0), height]
    bands = []
    top = 0
    while top < height:
        fitting = bisect_right(ends, top + tallest)
        if fitting and ends[fitting - 1] > top:  # whole parts
            bottom = ends[fitting - 1]
        else:  # an even share of the rest of a part
            rest = ends[fitting] - top
            bottom = top + _divide_up(rest, _divide_up(rest, tallest))
        bands.append(range(top, bottom))
        top = bottom
    return bands


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
