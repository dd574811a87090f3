"""Matrices whose values are worked out in float64 when they are read."""

from __future__ import annotations

from typing import Callable

import numpy as np

from gptmap.tensors.matrix import Matrix, from_array

BLOCK_ELEMENTS = 2**18


class Computed(Matrix):
    """`compute` gives the block of these rows and columns. It is rounded once, to the dtype that is read."""

    def __init__(self, name: str, shape: tuple[int, int], compute: Callable[[slice, slice], np.ndarray]) -> None:
        self.name, self.shape, self._compute = name, shape, compute

    def copy_to(self, out: np.ndarray, top: int, left: int) -> None:
        height, width = out.shape
        step = max(1, BLOCK_ELEMENTS // width)
        for start in range(0, height, step):
            stop = min(start + step, height)
            values = self._compute(slice(top + start, top + stop), slice(left, left + width))
            if out.dtype == np.float16:
                values = _as_half_if_it_fits(values)
            from_array(self.name, np.ascontiguousarray(values)).copy_to(out[start:stop], 0, 0)


def _as_half_if_it_fits(values: np.ndarray) -> np.ndarray:
    """The usual cast goes through float32, and so rounds twice. It is left to report what does not fit."""
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return halves if np.isfinite(halves).all() else values


def computed_whole(name: str, shape: tuple[int, int], compute: Callable[[], np.ndarray]) -> Matrix:
    """A small matrix, all of which is computed at each read."""
    return Computed(name, shape, lambda rows, columns: compute().reshape(shape)[rows, columns])


def as_float64(matrix: Matrix) -> np.ndarray:
    return matrix.read("float32").astype(np.float64)


def vector_times(vector: np.ndarray, matrix: Matrix) -> np.ndarray:
    """`vector @ matrix` in float64, a band at a time."""
    total, top = np.zeros(matrix.shape[1]), 0
    for band in matrix.bands("float32"):
        total += vector[top : top + len(band)] @ band.astype(np.float64)
        top += len(band)
    return total
