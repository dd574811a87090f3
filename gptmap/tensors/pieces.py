"""Copying blocks of stored arrays, so that neighbouring blocks share one read."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from gptmap.compiled import library
from gptmap.formats.stored import Stored
from gptmap.tensors.kernels import copy_or_refuse

TRANSPOSED_ROWS = 64  # a tile's height is the length of each run that it writes
TALLEST_ROWS = 512  # also what numpy needs, whose calls cost more than the kernel's
NARROW_COLUMNS = 2**10  # narrower pieces get taller tiles, so that the work outweighs the call
NEAR_COLUMNS = 2**10


class Piece(NamedTuple):
    """The block that starts at this row and column, and where it goes."""

    stored: Stored
    top: int
    left: int
    out: np.ndarray

    @property
    def right(self) -> int:
        return self.left + int(self.out.shape[1])


def copy_pieces(pieces: Sequence[Piece]) -> None:
    same_rows = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: (piece.top, piece.left)):  # a checksum is fed in the file's order
        if piece.out.size:
            same_rows[id(piece.stored), piece.top, len(piece.out)].append(piece)
    for group in same_rows.values():
        for neighbours in _neighbours(group):
            _copy_together(neighbours)


def _neighbours(pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
    first = 0
    for index in range(1, len(pieces)):
        if pieces[index].left - pieces[index - 1].right > NEAR_COLUMNS:
            yield pieces[first:index]
            first = index
    yield pieces[first:]


def _copy_together(pieces: Sequence[Piece]) -> None:
    stored, top, left, out = pieces[0]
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
