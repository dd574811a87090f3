"""A state's variables as a graph addresses them: by name and by replica, a band at a time."""

from __future__ import annotations

import math
from typing import Iterator, Mapping, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptmap.formats.stored import ALL, Stored

BAND_ELEMENTS = 2**22


class Band(NamedTuple):
    """Part of one replica's (in, out) matrix. It may be a view of a live session, so it is never written to."""

    rows: slice
    columns: slice
    values: Tensor


def as_tensor(values: np.ndarray) -> Tensor:
    """torch shares memory only with an array that is aligned and writable."""
    return torch.from_numpy(np.require(values, requirements=["C", "A", "W"]))


def empty_float32(shape: tuple[int, ...]) -> Tensor:
    """numpy asks for huge pages, which fill several times as fast as torch's."""
    return torch.from_numpy(np.empty(shape, np.float32))


def spans(length: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` that cover the length."""
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def band_spans(height: int, width: int) -> Iterator[slice]:
    return spans(height, max(1, BAND_ELEMENTS // max(1, width)))


class Variable:
    """One matrix for each replica. A vector is a matrix of one row."""

    def __init__(self, stored: Stored, is_vector: bool) -> None:
        self.name, self.dtype, self.is_vector = stored.name, stored.dtype, is_vector
        self.height, self.width = 1 if is_vector else stored.shape[-2], stored.flat_shape[1]
        self.replicas = math.prod(stored.shape) // (self.height * self.width)
        self._stored = stored

    def rows(self, replica: int, rows: slice) -> Tensor:
        first = replica * self.height
        return as_tensor(self._stored.block(slice(first + rows.start, first + rows.stop), ALL))

    def bands(self, replica: int) -> Iterator[Band]:
        for rows in band_spans(self.height, self.width):
            yield Band(rows, slice(0, self.width), self.rows(replica, rows))


class Variables:
    """The state by short names. Replica (i, j) has the index i * b + j, where b is `feature_blocks`."""

    def __init__(self, stored: Mapping[str, Stored], feature_blocks: int) -> None:
        self.stored, self.feature_blocks = stored, feature_blocks

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def parts(self, name: str) -> tuple[str, ...]:
        """The names of the arrays that hold this variable."""
        return (name,)

    def matrix(self, name: str) -> Variable:
        return Variable(self.stored[name], is_vector=False)

    def vector(self, name: str) -> Variable:
        return Variable(self.stored[name], is_vector=True)

    def entries(self, name: str) -> Tensor:
        """A small variable in float32, flattened to rows: of a vector, one for each replica."""
        return as_tensor(self.stored[name].block(ALL, ALL)).float()

    def whole(self, name: str) -> Tensor:
        """A vector in float32, with its replicas one after another."""
        return self.entries(name).flatten()
