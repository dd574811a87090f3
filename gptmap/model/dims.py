"""Sharding geometry: the dimensions of weights, the mesh of IPUs, and the rows and columns that each shard holds."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from enum import Enum
from typing import Mapping, NamedTuple

# A model's sizes by name. Every family has layers, hidden, heads, inner and vocab.
Sizes = Mapping[str, int]

# A session may have room for more of these than the model has.
EXTENSIBLE_SIZES = ("vocab", "positions")
NOUNS = {"hidden": "hidden units", "inner": "feed-forward units", "heads": "attention heads", "vocab": "tokens"}


class Axis(Enum):
    """An axis of the mesh of IPUs. Each value is the name of the option that sets its degree."""

    TP = "tp"
    TP2 = "tp2"  # its degree is 1, except in two-dimensional layouts
    ATTENTION = "attention_tp"


@dataclass(frozen=True)
class Mesh:
    """The degrees of tensor parallelism: `tp`, `tp2` and `attention_tp`."""

    tp: int
    tp2: int
    attention_tp: int

    @classmethod
    def of(cls, tp: int, tp2: int = 1, attention_tp: int | None = None) -> Mesh:
        return cls(tp, tp2, attention_tp or tp)

    def shards(self, axis: Axis | None) -> int:
        return int(getattr(self, axis.value)) if axis else 1


@dataclass(frozen=True)
class Dim:
    """One dimension of a weight, and the axis of the mesh along which it is split."""

    size: str | None  # a name in Sizes; None for a length of 1
    axis: Axis | None = None
    blocks: tuple[str, ...] = ()  # of that size each and side by side; every shard takes a part of each
    units: str = ""  # the size that counts what a shard holds whole, such as heads
    align: int = 0  # if set, the dimension is padded so that each shard is a multiple of this

    @property
    def block_count(self) -> int:
        return len(self.blocks) or 1

    def length(self, sizes: Sizes) -> int:
        return (sizes.get(self.size, 0) if self.size else 1) * self.block_count


def shape_of(dims: tuple[Dim, ...], sizes: Sizes) -> tuple[int, ...]:
    return tuple(dim.length(sizes) for dim in dims)


def matrix_shape(dims: tuple[Dim, ...], sizes: Sizes) -> tuple[int, int]:
    """Return a weight's shape as a matrix. A vector counts as a matrix of one row."""
    *rows, columns = shape_of(dims, sizes)
    return (rows[0] if rows else 1), columns


HIDDEN = Dim("hidden", Axis.TP2)
HEADS = Dim("hidden", Axis.TP, units="heads")
QKV = Dim("hidden", Axis.TP, blocks=("Q", "K", "V"), units="heads")
INNER = Dim("inner", Axis.TP)
TOKENS = Dim("vocab", Axis.TP, align=16)
LOGITS = Dim("vocab", Axis.TP, align=1)


def counted(sizes: Sizes, name: str) -> str:
    """Put a size into words, such as "12 attention heads"."""
    return f"{sizes[name]} {NOUNS.get(name, name)}"


class DimSplit(NamedTuple):
    """How one dimension of a weight is divided among shards.

    The dimension consists of `fused` blocks, such as Q, K and V. After padding, each block is cut into `shards` parts
    of `part` elements.
    """

    shards: int = 1
    part: int = 1
    fused: int = 1

    @classmethod
    def of(cls, dim: Dim, sizes: Sizes, mesh: Mesh) -> DimSplit:
        shards = mesh.shards(dim.axis)
        unit = dim.align or 1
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
    """How one weight is split over a mesh of IPUs. A vector counts as a matrix of one row.

    >>> from gptmap.model.dims import HIDDEN, TOKENS
    >>> Geometry((TOKENS, HIDDEN), {"vocab": 50257, "hidden": 768}, Mesh.of(4)).host_shape
    (4, 12576, 768)
    """

    def __init__(self, dims: tuple[Dim, ...], sizes: Sizes, mesh: Mesh) -> None:
        self._dims = dims
        splits = [DimSplit.of(dim, sizes, mesh) for dim in dims]
        self.rows = splits[-2] if len(splits) > 1 else DimSplit()
        self.columns = splits[-1]
        self.shards = math.prod(split.shards for split in splits)
        self.host_shape = (*leading_axis(self.shards), *(split.per_shard for split in splits))

    @property
    def replicas(self) -> list[tuple[int, int]]:
        """A pair (row shard, column shard) for each IPU, which says what part of the matrix that IPU holds.

        The index along `tp` varies slowest.
        """
        rows = range(self.rows.shards)
        columns = range(self.columns.shards)
        if self._dims[-1].axis is Axis.TP:
            return [(row, column) for column in columns for row in rows]
        return [(row, column) for row in rows for column in columns]

    def shrunk(self, along_rows: bool, factor: int) -> Geometry:
        """Return how the array of this weight's 4-bit codes or scales is sharded. It is `factor` times smaller."""
        split = self.rows if along_rows else self.columns
        if split.part % factor:  # values then span a shard's fused blocks, which count as one
            split = DimSplit(split.shards, split.per_shard)
        shrunk = copy.copy(self)
        setattr(shrunk, "rows" if along_rows else "columns", split._replace(part=split.part // factor))
        return shrunk

    def describe(self) -> str:
        blocks = self._dims[-1].blocks
        splits = {"rows": self.rows, f"{', '.join(blocks)} each" if blocks else "columns": self.columns}
        return ", ".join(f"{name} / {split.shards}" for name, split in splits.items() if split.shards > 1) or "whole"


def leading_axis(shards: int) -> tuple[int, ...]:
    """Return the start of a variable's shape: `(shards,)`, or `()` if there is only one shard."""
    return (shards,) if shards > 1 else ()


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
