"""Where each of the source's elements belongs in a variable.

Positions are those of the (in, out) matrix, and a vector is a matrix of one row. A replica's part may reach beyond
the source: the rest is padding.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Sequence, TypeVar, cast

import numpy as np

from gptmap.graphs.variables import ShardedVariable

Array = TypeVar("Array", bound=Any)  # numpy's or torch's


class SourceRectangle(NamedTuple):
    """A rectangle of a source tensor, as high as a replica. A replica holds its pieces side by side."""

    source: str
    top: int
    left: int
    width: int


class Placement(ABC):
    """A variable, and the source tensors that it holds. `transposed` says that they are stored (out, in)."""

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
        """What replica (i, j) holds. The replicas of a vector are all numbered by i."""


class Rows(Placement):
    """Shard i holds block i of the rows, and of those block j of the columns."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        return [SourceRectangle(self.sources[0], i * variable.height, j * variable.width, variable.width)]


class Columns(Placement):
    """Shard i holds block i of the columns of each source in turn, and of those block j of the rows."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        width = variable.width // len(self.sources)
        return [SourceRectangle(source, j * variable.height, i * width, width) for source in self.sources]


class Thirds(Placement):
    """The source's columns are all queries, all keys and all values. Shard i holds block i of each."""

    def pieces(self, i: int, j: int, variable: ShardedVariable, source_width: int) -> list[SourceRectangle]:
        width = variable.width // 3
        lefts = [third * (source_width // 3) + i * width for third in range(3)]
        return [SourceRectangle(self.sources[0], j * variable.height, left, width) for left in lefts]


class PooledThirds(Thirds):
    """A vector of which all shards share each entry. A reader takes the mean entry for every shard's."""

    def pool(self, tensor: np.ndarray, width: int) -> np.ndarray:
        """Return the mean over the shards of a source vector's entries, which have this width."""
        return np.ravel(tensor.reshape(3, -1, width // 3).mean(axis=1, dtype=np.float64))


class HeadByHead(Placement):
    """The source's columns are one head's query, key and value, then the next head's.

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
    """Shard i holds block i of each of some parts of one (out, in) source, such as its keys and its values.

    `parts` gives for each where its columns start in the source: one start for each run of `run` columns.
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
    """Return a vector whose replicas, one after another, are the source."""
    return Columns(variable, source)


def weight_and_bias(variable: str, source: str) -> list[Placement]:
    """Return the two vectors of a layer norm."""
    return [whole(f"{variable}.{kind}", f"{source}.{kind}") for kind in ("weight", "bias")]
