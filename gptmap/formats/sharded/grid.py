"""An array that is stored as rectangular chunks, in any number of files."""

from __future__ import annotations

import math
from collections import Counter
from functools import cached_property, partial
from itertools import product
from typing import Callable, NamedTuple, Sequence

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.stored import ArraySpec, FileArray, LazyArray, Visit, storage_dtype

Shape = Sequence[int]


class Chunk:
    """One rectangular part of a sharded matrix. Its file is opened only when its values are needed."""

    def __init__(self, rows: range, columns: range, load: Callable[[], LazyArray]) -> None:
        self.rows = rows
        self.columns = columns
        self._load = load

    @cached_property
    def array(self) -> LazyArray:
        return self._load()


class Box(NamedTuple):
    """The offsets and sizes of one chunk within its tensor."""

    offsets: Shape
    sizes: Shape

    def as_chunk(self, whole: ArraySpec, load: Callable[[], LazyArray]) -> Chunk:
        """Return the rows and columns that this part covers, when the tensor is flattened to a matrix."""
        if tuple(self.sizes[1:-1]) != whole.shape[1:-1]:
            raise GptmapError(f"{whole.name} is split along an inner axis, as no weight of a supported model is.")
        top = self.offsets[0] * math.prod(whole.shape[1:-1]) if len(whole.shape) > 1 else 0
        left, width = (self.offsets[-1], self.sizes[-1]) if whole.shape else (0, 1)
        return Chunk(range(top, top + math.prod(self.sizes[:-1])), range(left, left + width), load)


def tile_exactly(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether rectangular parts of a tensor cover each of its elements exactly once.

    The test takes linear time. Each corner of a part gets the sign +1 or -1, alternating along every axis, so
    neighbouring parts cancel at the corners that they share. The cover is exact if only the tensor's own corners
    remain.
    """
    if any(len(box.offsets) != len(shape) or len(box.sizes) != len(shape) for box in boxes):
        return False
    split_axes = [
        axis for axis, size in enumerate(shape) if any(box.offsets[axis] or box.sizes[axis] != size for box in boxes)
    ]
    if len(split_axes) > 4:  # which no parallelism does, and each axis doubles the corners
        return False
    signs = [math.prod(factors) for factors in product((1, -1), repeat=len(split_axes))]
    corners: Counter[tuple[int, ...]] = Counter()

    def add(box: Box, weight: int) -> None:
        ends = [(box.offsets[axis], box.offsets[axis] + box.sizes[axis]) for axis in split_axes]
        for corner, sign in zip(product(*ends), signs):
            corners[corner] += weight * sign

    add(Box([0] * len(shape), shape), -1)
    for box in boxes:
        add(box, 1)
    return 0 in shape or not any(corners.values())


class GridArray(LazyArray):
    """An array that is joined from chunks as it is read. The chunks are listed at the first read."""

    def __init__(self, spec: ArraySpec, list_chunks: Callable[[], list[Chunk]]) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._list_chunks = list_chunks
        self._listed: list[list[Chunk]] = []  # a renamed copy shares this list, and so the opened chunks

    @property
    def chunks(self) -> list[Chunk]:
        if not self._listed:
            self._listed.append(self._list_chunks())
        return self._listed[0]

    def _chunks_in(self, rows: range, columns: range) -> list[Chunk]:
        return [chunk for chunk in self.chunks if _overlap(chunk.rows, rows) and _overlap(chunk.columns, columns)]

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        row_range = range(self.flat_shape[0])[rows]
        column_range = range(self.flat_shape[1])[columns]
        return self._joined(self._chunks_in(row_range, column_range), row_range, column_range)

    def _joined(self, chunks: Sequence[Chunk], rows: range, columns: range) -> np.ndarray:
        values = np.empty((len(rows), len(columns)), "float32" if self.dtype == "bfloat16" else self.dtype)
        for chunk in chunks:
            own_rows = _overlap(chunk.rows, rows)
            own_columns = _overlap(chunk.columns, columns)
            part = chunk.array.block(_within(own_rows, chunk.rows), _within(own_columns, chunk.columns))
            values[_within(own_rows, rows), _within(own_columns, columns)] = part
        return values

    def read_rows_into(self, out: np.ndarray, top: int) -> bool:
        rows = range(top, top + len(out))
        columns = range(self.flat_shape[1])
        chunks = self._chunks_in(rows, columns)
        is_in_one = len(chunks) == 1 and out.shape[1] == len(columns)
        return is_in_one and chunks[0].array.read_rows_into(out, top - chunks[0].rows.start)

    def scan(self, rows: range, columns: range, visit: Visit, least_rows: int = 1) -> None:
        """Read a block of the array a few rows at a time. Rows that span several ranks' files are joined first."""
        done = rows.start
        spanning = [chunk for chunk in self._chunks_in(rows, columns) if _overlap(chunk.columns, columns) == columns]
        for chunk in sorted(spanning, key=lambda chunk: chunk.rows.start):
            own_rows = _overlap(chunk.rows, rows)
            super().scan(range(done, own_rows.start), columns, _shifted(visit, done - rows.start), least_rows)
            chunk.array.scan(
                _moved(own_rows, -chunk.rows.start),
                _moved(columns, -chunk.columns.start),
                _shifted(visit, own_rows.start - rows.start),
                least_rows,
            )
            done = own_rows.stop
        super().scan(range(done, rows.stop), columns, _shifted(visit, done - rows.start), least_rows)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _moved(span: range, distance: int) -> range:
    return range(span.start + distance, span.stop + distance)


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _shifted(visit: Visit, rows: int) -> Visit:
    return lambda done, tile: visit(rows + done, tile)


class Run(NamedTuple):
    """A range of consecutive values in one rank's flat buffer, which holds part of a tensor."""

    buffer: FileArray
    start: int
    length: int

    def as_array(self, name: str, shape: tuple[int, ...]) -> FileArray:
        """Return the start of this range of the buffer as an array of the given shape."""
        offset = self.buffer.offset + self.start * storage_dtype(self.buffer.dtype).itemsize
        return FileArray(ArraySpec(name, shape, self.buffer.dtype), self.buffer.file, offset, self.buffer.checked)


def chunks_of_runs(spec: ArraySpec, runs: Sequence[Run]) -> list[Chunk]:
    """Work out which rectangles of a matrix are held by each range of a flat buffer. A range may end within a row."""
    width = spec.flat_shape[1]
    chunks = []
    position = 0
    for run in runs:
        while run.length:
            top, left = divmod(position, width)
            has_whole_rows = left == 0 and run.length >= width
            shape = (run.length // width, width) if has_whole_rows else (1, min(run.length, width - left))
            rows = range(top, top + shape[0])
            chunks.append(Chunk(rows, range(left, left + shape[1]), partial(run.as_array, spec.name, shape)))
            count = math.prod(shape)
            position += count
            run = Run(run.buffer, run.start + count, run.length - count)
    return chunks
