"""Growing a lazy matrix at its bottom and its right."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from gptmap.tensors.kernels import cast
from gptmap.tensors.matrix import Deferred, Full, Matrix, concat, from_array


def padded(matrix: Matrix, shape: tuple[int, int], fill: float = 0) -> Matrix:
    (height, width), (rows, columns) = matrix.shape, shape
    if rows > height:
        matrix = concat([matrix, Full((rows - height, width), fill)])
    if columns > width:
        matrix = concat([matrix, Full((rows, columns - width), fill)], axis=1)
    return matrix


def mean_row(matrix: Matrix, dtype: str) -> np.ndarray:
    """Taken after casting and in float64, so that a reshard gives the same bits."""
    total = np.zeros(matrix.shape[1])
    for band in matrix.bands(dtype):
        total += cast(band, "float32").sum(axis=0, dtype=np.float64)
    return (total / matrix.shape[0]).astype(dtype)


def with_mean_rows(matrix: Matrix, height: int, dtype: str) -> Matrix:
    """The matrix, grown to this height with its mean row."""
    shape = height - matrix.shape[0], matrix.shape[1]
    if shape[0] <= 0:
        return matrix

    @lru_cache(maxsize=None)
    def rows() -> Matrix:
        return from_array("the mean row", np.broadcast_to(mean_row(matrix, dtype), shape))

    return concat([matrix, Deferred(shape, rows)])
