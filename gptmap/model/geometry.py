"""Which rows and columns of a weight each shard holds."""

from __future__ import annotations

import math
from typing import NamedTuple

from gptmap.model.dims import Axis, Dim, Mesh, Sizes


class Cut(NamedTuple):
    """One dimension: `fused` blocks, each cut into `shards` parts of `part` entries, padding included."""

    shards: int = 1
    part: int = 1
    fused: int = 1

    @classmethod
    def of(cls, dim: Dim, sizes: Sizes, mesh: Mesh) -> Cut:
        shards, unit = mesh.shards(dim.axis), dim.align or 1
        units_per_part = math.ceil(dim.length(sizes) / (dim.block_count * shards * unit))
        return cls(shards, units_per_part * unit, dim.block_count)

    @property
    def per_shard(self) -> int:
        return self.part * self.fused

    @property
    def padded(self) -> int:
        return self.per_shard * self.shards

    def span(self, block: int, shard: int) -> slice:
        start = (block * self.shards + shard) * self.part
        return slice(start, start + self.part)


class Geometry:
    """A weight on a mesh. A vector counts as a matrix of one row.

    >>> from gptmap.model.dims import HIDDEN, TOKENS
    >>> Geometry((TOKENS, HIDDEN), {"vocab": 50257, "hidden": 768}, Mesh.of(4)).host_shape
    (4, 12576, 768)
    """

    def __init__(self, dims: tuple[Dim, ...], sizes: Sizes, mesh: Mesh) -> None:
        self._dims = dims
        cuts = [Cut.of(dim, sizes, mesh) for dim in dims]
        self.rows = cuts[-2] if len(cuts) > 1 else Cut()
        self.columns = cuts[-1]
        self.shards = math.prod(cut.shards for cut in cuts)
        self.host_shape = (*leading_axis(self.shards), *(cut.per_shard for cut in cuts))

    @property
    def replicas(self) -> list[tuple[int, int]]:
        """The row shard and the column shard of each replica. The index along `tp` varies slowest."""
        rows, columns = range(self.rows.shards), range(self.columns.shards)
        if self._dims[-1].axis is Axis.TP:
            return [(row, column) for column in columns for row in rows]
        return [(row, column) for row in rows for column in columns]

    def describe(self) -> str:
        blocks = self._dims[-1].blocks
        cuts = {"rows": self.rows, f"{', '.join(blocks)} each" if blocks else "columns": self.columns}
        return ", ".join(f"{name} / {cut.shards}" for name, cut in cuts.items() if cut.shards > 1) or "whole"


def leading_axis(shards: int) -> tuple[int, ...]:
    """A variable of one shard has none."""
    return (shards,) if shards > 1 else ()


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
