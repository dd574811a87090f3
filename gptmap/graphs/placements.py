"""Placements, which say where each element of a Hugging Face tensor belongs in a sharded variable.

Rows and columns are counted in the matrix of shape (inputs, outputs), and a vector is a matrix of one row. Any part of
a shard that lies beyond the source tensor is padding.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Sequence, TypeVar, cast

import numpy as np

from gptmap.graphs.variables import ShardedVariable

Array = TypeVar("Array", bound=Any)  # numpy's or torch's


class SourceRectangle(NamedTuple):
    """A block of rows and columns in a Hugging Face tensor that one IPU holds."""

    source: str
    top: int
    left: int
    width: int


class Placement(ABC):
    """Describes which elements of which Hugging Face tensors each shard of a variable should hold.

    `transposed` says that those tensors are stored as (out, in).
    """

    def __init__(self, variable: str, *sources: str, transposed: bool = False) -> None:
        self.variable = variable
        self.sources = sources
        self.is_transposed = transposed

    def oriented(self, tensor: Array) -> Array:
        """Return a view of a source tensor as an (in, out) matrix."""
        if tensor.ndim == 1:
            return cast(Array, tensor[None])
        return cast(Array, tensor.T) if self.is_transposed else tensor

    @abstractmethod
    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        """Return the blocks of the Hugging Face tensors that one IPU holds.

        i is the number of its shard. j is its position along `tp2`, which is 0 for a vector or a one-dimensional
        layout.
        """


class Rows(Placement):
    """Describes a row-parallel matrix, whose shards each hold some of the rows."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        return [SourceRectangle(self.sources[0], i * variable.height, j * variable.width, variable.width)]


class Columns(Placement):
    """Describes a column-parallel matrix, whose shards each hold some columns of every source tensor."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        width = variable.width // len(self.sources)
        return [SourceRectangle(source, j * variable.height, i * width, width) for source in self.sources]


class Thirds(Placement):
    """Says how a fused QKV tensor is sharded: each shard holds its own part of the queries, keys and values."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        width = variable.width // 3
        lefts = [third * (source_width // 3) + i * width for third in range(3)]
        return [SourceRectangle(self.sources[0], j * variable.height, left, width) for left in lefts]


class PooledThirds(Thirds):
    """Says how the stock two-dimensional graph stores the QKV bias, which is the same for all shards."""

    def pool(self, tensor: np.ndarray, width: int) -> np.ndarray:
        """Return the mean of the shards of a fused QKV bias. Each shard has `width` values."""
        return np.ravel(tensor.reshape(3, -1, width // 3).mean(axis=1, dtype=np.float64))


class HeadByHead(Placement):
    """Says how to shard a fused QKV tensor that has each head's query, key and value next to one another.

    Shard i holds the queries of its heads, then their keys, then their values.
    """

    def __init__(self, variable: str, source: str, head_size: int) -> None:
        super().__init__(variable, source, transposed=True)
        self._head_size = head_size

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        size = self._head_size
        heads = range(i * variable.width, (i + 1) * variable.width, 3 * size)
        lefts = [head + part * size for part in range(3) for head in heads]
        return [SourceRectangle(self.sources[0], j * variable.height, left, size) for left in lefts]


class Gathered(Placement):
    """Describes a variable that takes only some columns of a fused source tensor, such as its keys and values.

    `parts` has an entry for the keys, one for the values, and so on. Each entry lists the first columns of ranges that
    are `run` wide. Every shard gets an equal share of each part.
    """

    def __init__(self, variable: str, source: str, parts: Sequence[Sequence[int]], run: int) -> None:
        super().__init__(variable, source, transposed=True)
        self._parts = parts
        self._run = run

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        width = variable.width // len(self._parts)
        step = math.gcd(width, self._run)
        pieces = []
        for starts in self._parts:
            for column in range(i * width, (i + 1) * width, step):
                pieces.append(
                    SourceRectangle(self.sources[0], 0, starts[column // self._run] + column % self._run, step)
                )
        return pieces


def whole(variable: str, source: str) -> Placement:
    """Describe a vector that is cut into consecutive shards."""
    return Columns(variable, source)


def weight_and_bias(variable: str, source: str) -> list[Placement]:
    """Say which source tensors a layer norm's weight and bias variables come from."""
    return [whole(f"{variable}.{kind}", f"{source}.{kind}") for kind in ("weight", "bias")]
