"""Placements, which say where each element of a Hugging Face tensor belongs in a sharded variable.

Positions are those of the (in, out) matrix, and a vector is a matrix of one row. Where a replica's part reaches beyond
the source tensor, the rest is padding.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Sequence, TypeVar, cast

import numpy as np

from gptmap.graphs.variables import ShardedVariable

Array = TypeVar("Array", bound=Any)  # numpy's or torch's


class SourceRectangle(NamedTuple):
    """A rectangle of a source tensor that one replica holds. A replica stores its rectangles side by side."""

    source: str
    top: int
    left: int
    width: int


class Placement(ABC):
    """The rule by which one variable holds the elements of its source tensors.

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
        """Return the rectangles of the source that replica (i, j) holds. For a vector, only i counts."""


class Rows(Placement):
    """A placement that splits a matrix by rows among the shards i, and by columns among the blocks j."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        return [SourceRectangle(self.sources[0], i * variable.height, j * variable.width, variable.width)]


class Columns(Placement):
    """A placement that splits each source by columns among the shards i, and by rows among the blocks j."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        width = variable.width // len(self.sources)
        return [SourceRectangle(source, j * variable.height, i * width, width) for source in self.sources]


class Thirds(Placement):
    """A placement for a fused QKV tensor. Each shard holds its own part of the queries, the keys and the values."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        width = variable.width // 3
        lefts = [third * (source_width // 3) + i * width for third in range(3)]
        return [SourceRectangle(self.sources[0], j * variable.height, left, width) for left in lefts]


class PooledThirds(Thirds):
    """The placement of the QKV bias in the stock two-dimensional graph, where all shards add the same bias."""

    def pool(self, tensor: np.ndarray, width: int) -> np.ndarray:
        """Average a fused QKV vector over the shards, each of which holds `width` of its values."""
        return np.ravel(tensor.reshape(3, -1, width // 3).mean(axis=1, dtype=np.float64))


class HeadByHead(Placement):
    """A placement for a fused QKV tensor that has each head's query, key and value next to one another.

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
    """A placement for some parts of one fused (out, in) tensor, such as its keys and its values.

    Each shard holds its share of each part. `parts` lists where a part's columns start in the source, with one start
    for each run of `run` columns.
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
    """Return the placement of a vector whose replicas, joined in order, equal the source."""
    return Columns(variable, source)


def weight_and_bias(variable: str, source: str) -> list[Placement]:
    """Return the placements of a layer norm's weight and bias."""
    return [whole(f"{variable}.{kind}", f"{source}.{kind}") for kind in ("weight", "bias")]
