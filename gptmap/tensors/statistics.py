"""Comparing two matrices, and counting the special values of an array, without holding either in memory."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import numpy as np

from gptmap.formats.stored import ALL, BFLOAT16, LazyArray, postponed_checks
from gptmap.tensors.kernels import aligned_empty, cast, cast_into, tolerating_non_finite
from gptmap.tensors.matrix import Matrix

TILE_ELEMENTS = 2**17
DOT_ELEMENTS = 2**13  # for longer products, BLAS starts threads of its own
ALIGNED_BLOCK_BYTES = 2**23
# Where one side is transposed, a block's height and its width are each the length of some reads.
CROSSED_BLOCK_BYTES = 2**24
CROSSED_BLOCK_WIDTH = 2**12
INFINITY_BITS = {np.dtype(np.float16): 0x7C00, BFLOAT16: 0x7F80, np.dtype(np.float32): 0x7F800000}


class MatrixDistance(NamedTuple):
    squared_norm_of_first: float
    squared_norm_of_difference: float
    equal: bool


class ValueCounts(NamedTuple):
    nans: int
    infinities: int
    largest_magnitude: float  # of the finite values, or 0
    negatives: int  # below zero: not -0 or NaN
    zeros: int


def compare(first: Matrix, second: Matrix, dtype: str) -> MatrixDistance:
    """Measure how far two matrices of one shape differ, after casting both to this dtype.

    They are equal if they have the same bits, except for the signs of zeros. NaN and infinity show in the norms.

    >>> from gptmap.tensors.matrix import ConstantMatrix
    >>> compare(ConstantMatrix((2, 2), 3), ConstantMatrix((2, 2), 2), "float16")
    MatrixDistance(squared_norm_of_first=36.0, squared_norm_of_difference=4.0, equal=False)
    """
    if first.shape != second.shape:
        raise ValueError(f"Cannot compare shapes {first.shape} and {second.shape}.")
    norm = 0.0
    difference = 0.0
    equal = True
    comparer = _TileComparer(dtype)
    with postponed_checks(), tolerating_non_finite(), np.errstate(all="ignore"):
        for tiles in _tile_pairs(first.built(), second.built(), "float32" if dtype == "bfloat16" else dtype):
            part = comparer.compare(*(cast(tile, dtype) if dtype == "bfloat16" else tile for tile in tiles))
            norm += part.squared_norm_of_first
            difference += part.squared_norm_of_difference
            equal &= part.equal
    return MatrixDistance(norm, difference, equal)


def _tile_pairs(first: Matrix, second: Matrix, dtype: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if not first.is_stored_along(0) and not second.is_stored_along(0):
        first = first.T
        second = second.T
    (height, width) = first.shape
    itemsize = np.dtype(dtype).itemsize
    if first.is_stored_along(0) and second.is_stored_along(0):
        block_width = max(1, width)
        block_bytes = ALIGNED_BLOCK_BYTES
    else:
        block_width = max(1, min(width, CROSSED_BLOCK_WIDTH))
        block_bytes = CROSSED_BLOCK_BYTES
    block_height = max(1, min(height, block_bytes // (block_width * itemsize)))
    memory = aligned_empty((2, block_height * block_width), np.dtype(dtype))
    for top in range(0, height, block_height):
        for left in range(0, width, block_width):
            shape = min(block_height, height - top), min(block_width, width - left)
            ours, theirs = memory[:, : math.prod(shape)]
            first.copy_to(ours.reshape(shape), top, left)
            second.copy_to(theirs.reshape(shape), top, left)
            for start in range(0, len(ours), TILE_ELEMENTS):
                yield ours[start : start + TILE_ELEMENTS], theirs[start : start + TILE_ELEMENTS]


class _TileComparer:
    """Compares two matrices one block at a time. It reuses its buffers, since allocating them would be slower."""

    def __init__(self, dtype: str) -> None:
        wide = np.float32 if dtype == "float16" else np.float64  # in which no square overflows or vanishes
        self._first, self._second = np.empty((2, TILE_ELEMENTS), wide)

    def compare(self, first: np.ndarray, second: np.ndarray) -> MatrixDistance:
        values = self._widen(first, self._first)
        norm = _squared_norm(values)
        if math.isfinite(norm) and _have_same_bytes(first, second):
            return MatrixDistance(norm, 0.0, True)
        values -= self._widen(second, self._second)
        difference = _squared_norm(values)
        if math.isfinite(difference):
            return MatrixDistance(norm, difference, difference == 0)
        agrees = (_bits(first) == _bits(second)) | (values == 0)
        return MatrixDistance(norm, difference, bool(agrees.all()))

    def _widen(self, tile: np.ndarray, memory: np.ndarray) -> np.ndarray:
        wide = memory[: len(tile)]
        cast_into(tile, wide)
        return wide


def _have_same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    word = f"u{math.gcd(first.nbytes, 8)}"  # the widest that fits is the fastest
    return bool((first.view(word) == second.view(word)).all())


def _squared_norm(values: np.ndarray) -> float:
    whole = len(values) - len(values) % DOT_ELEMENTS
    rows = values[:whole].reshape(-1, 1, DOT_ELEMENTS)
    rest = values[whole:]
    return float((rows @ rows.swapaxes(1, 2)).sum(dtype=np.float64) + rest @ rest)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def summarise(stored: LazyArray, rows: slice = ALL) -> ValueCounts:
    """Count the NaNs, infinities, negatives and zeros in some rows of an array, and find the largest magnitude.

    >>> from gptmap.formats.stored import MemoryArray
    >>> summarise(MemoryArray("x", np.array([np.nan, -np.inf, -2, -0.0, 1], np.float16)))
    ValueCounts(nans=1, infinities=1, largest_magnitude=2.0, negatives=2, zeros=1)
    """
    height, width = stored.flat_shape
    parts = [ValueCounts(0, 0, 0.0, 0, 0)]
    with postponed_checks():
        stored.scan(range(height)[rows], range(width), lambda _, tile: parts.append(_summarise_tile(tile)))
    nans, infinities, largest, negatives, zeros = zip(*parts)
    return ValueCounts(int(sum(nans)), int(sum(infinities)), max(largest), int(sum(negatives)), int(sum(zeros)))


def _summarise_tile(tile: np.ndarray) -> ValueCounts:
    if tile.dtype not in INFINITY_BITS:
        return _summarise_values(tile.astype(np.float64))
    # Finite floats order as their bits do, and numpy is many times faster on integers than on halves.
    bits = _bits(tile)
    sign = 1 << (8 * tile.itemsize - 1)
    magnitudes = bits & (sign - 1)
    largest = np.array([magnitudes.max(initial=0)], bits.dtype)
    if largest[0] >= INFINITY_BITS[tile.dtype]:
        return _summarise_values(cast(tile, "float32"))
    magnitude = float(cast(largest.view(tile.dtype), "float32")[0])
    return ValueCounts(0, 0, magnitude, _count(bits > sign), _count(magnitudes == 0))


def _summarise_values(values: np.ndarray) -> ValueCounts:
    with np.errstate(invalid="ignore"):
        largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        nans = _count(np.isnan(values))
        infinities = _count(np.isinf(values))
        return ValueCounts(nans, infinities, largest, _count(values < 0), _count(values == 0))


def _count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))
