"""Cutting a logical matrix into shards, and joining it again. Both are lazy."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from gptmap.model.geometry import Geometry
from gptmap.tensors.kernels import cast
from gptmap.tensors.matrix import Deferred, Full, Matrix, concat, from_array


def pad(matrix: Matrix, geometry: Geometry, fill: float) -> Matrix:
    (height, width), rows, columns = matrix.shape, geometry.rows.padded, geometry.columns.padded
    if rows > height:
        matrix = concat([matrix, Full((rows - height, width), fill)])
    return concat([matrix, Full((rows, columns - width), fill)], axis=1) if columns > width else matrix


def with_mean_rows(matrix: Matrix, count: int, dtype: str) -> Matrix:
    """The mean is taken after casting and in float64, so that a reshard gives the same bits."""

    @lru_cache(maxsize=None)
    def rows() -> Matrix:
        total = sum(cast(band, "float32").sum(axis=0, dtype=np.float64) for band in matrix.bands(dtype))
        return from_array("the mean row", np.tile(np.divide(total, matrix.shape[0]).astype(dtype), (count, 1)))

    return concat([matrix, Deferred((count, matrix.shape[1]), rows)]) if count else matrix


def split(padded: Matrix, geometry: Geometry, transposed: bool = False) -> Matrix:
    """The shards one under another, as a variable's bytes lie."""
    rows, columns = geometry.rows, geometry.columns

    def shard(row: int, column: int) -> Matrix:
        blocks = [padded[rows.span(0, row), columns.span(block, column)] for block in range(columns.fused)]
        return concat(blocks, axis=1).T if transposed else concat(blocks, axis=1)

    height, width = (columns.per_shard, rows.per_shard) if transposed else (rows.per_shard, columns.per_shard)
    shape = len(geometry.replicas) * height, width
    return Deferred(shape, lambda: concat([shard(*replica) for replica in geometry.replicas]))


def join(variable: Matrix, geometry: Geometry, transposed: bool = False) -> Matrix:
    """The inverse of `split`."""
    rows, columns = geometry.rows, geometry.columns
    height = columns.per_shard if transposed else rows.per_shard
    shards = {place: variable[n * height : (n + 1) * height, :] for n, place in enumerate(geometry.replicas)}

    def part(row: int, column: int, block: int) -> Matrix:
        shard = shards[row, column].T if transposed else shards[row, column]
        return shard[:, block * columns.part : (block + 1) * columns.part]

    order = [(column, block) for block in range(columns.fused) for column in range(columns.shards)]
    return concat([concat([part(row, *place) for place in order], axis=1) for row in range(rows.shards)])
