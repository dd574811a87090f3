"""Cutting a logical matrix into shards, and joining it again. Both are lazy."""

from __future__ import annotations

from gptmap.model.geometry import Geometry
from gptmap.tensors.matrix import Deferred, Matrix, concat


def split(padded: Matrix, geometry: Geometry, transposed: bool) -> Matrix:
    """The shards one under another, as a variable's bytes lie."""
    rows, columns = geometry.rows, geometry.columns

    def shard(row: int, column: int) -> Matrix:
        blocks = [padded[rows.span(0, row), columns.span(block, column)] for block in range(columns.fused)]
        return concat(blocks, axis=1).T if transposed else concat(blocks, axis=1)

    height, width = (columns.per_shard, rows.per_shard) if transposed else (rows.per_shard, columns.per_shard)
    shape = geometry.shards * height, width
    return Deferred(shape, lambda: concat([shard(*replica) for replica in geometry.replicas]))


def join(variable: Matrix, geometry: Geometry, transposed: bool = False) -> Matrix:
    """The inverse of `split`."""
    rows, columns = geometry.rows, geometry.columns
    height = columns.per_shard if transposed else rows.per_shard
    shards = {place: variable[n * height : (n + 1) * height, :] for n, place in enumerate(geometry.replicas)}

    def part(row: int, column: int, block: int) -> Matrix:
        shard = shards[row, column].T if transposed else shards[row, column]
        return shard[:, block * columns.part : (block + 1) * columns.part]

    def shard_row(row: int) -> Matrix:
        parts = [part(row, column, block) for block in range(columns.fused) for column in range(columns.shards)]
        return concat(parts, axis=1)

    return concat([shard_row(row) for row in range(rows.shards)])
