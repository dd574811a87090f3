"""Which rows and columns of a weight each shard holds."""

from __future__ import annotations

from typing import NamedTuple

from gptmap.model.table import TP, Dim


class Sizes(NamedTuple):
    layers: int
    hidden: int
    inner: int
    vocab: int
    positions: int
    classes: int

    def of(self, dim: Dim) -> int:
        return int(getattr(self, dim.size)) * dim.fused

    def shape(self, dims: tuple[Dim, ...]) -> tuple[int, ...]:
        return tuple(map(self.of, dims))


class Mesh(NamedTuple):
    tp: int
    tp2: int = 1

    def shards(self, dim: Dim) -> int:
        return 1 if dim.axis is None else self[dim.axis]


class Cut(NamedTuple):
    """One dimension: `fused` blocks, each cut into `shards` parts of `part` entries, padding included."""

    shards: int = 1
    part: int = 1
    fused: int = 1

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

    >>> from gptmap.model.table import HIDDEN, TOKENS
    >>> Geometry((TOKENS, HIDDEN), Sizes(12, 768, 3072, 50257, 1024, 0), Mesh(4)).host_shape
    (4, 12576, 768)
    """

    def __init__(self, dims: tuple[Dim, ...], sizes: Sizes, mesh: Mesh) -> None:
        cuts = [_cut(dim, sizes, mesh) for dim in dims]
        self.rows, self.columns = [Cut(), *cuts][-2:]
        grid = [(row, column) for row in range(self.rows.shards) for column in range(self.columns.shards)]
        # The (row shard, column shard) of each replica: the tp index varies slowest.
        self.replicas = sorted(grid, key=lambda pair: pair[::-1]) if dims[-1].axis == TP else grid
        self.leading = (len(grid),) if len(grid) > 1 else ()
        self.host_shape = (*self.leading, *(cut.per_shard for cut in cuts))

    def describe(self) -> str:
        cuts = {"rows": self.rows, "Q, K, V each" if self.columns.fused > 1 else "columns": self.columns}
        return ", ".join(f"{name} / {cut.shards}" for name, cut in cuts.items() if cut.shards > 1) or "whole"


def _cut(dim: Dim, sizes: Sizes, mesh: Mesh) -> Cut:
    shards, unit = mesh.shards(dim), dim.align or 1
    part = -(-sizes.of(dim) // (dim.fused * shards * unit)) * unit
    return Cut(shards, part, dim.fused)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
