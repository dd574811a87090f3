"""Reading a session's variables one shard at a time, for a forward pass. 4-bit weights are decoded on the way."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Callable, Iterator, Mapping, NamedTuple

import numpy as np

from gptmap.formats.stored import ALL, LazyArray
from gptmap.tensors.kernels import cast

BAND_ELEMENTS = 2**21

SUFFIXES = ("_compressed", "_decompression_scale", "_decompression_bias")


class Band(NamedTuple):
    """Some rows or columns of one shard of a matrix.

    The values may belong to a live session, so never write to them.
    """

    rows: slice
    columns: slice
    values: np.ndarray


def as_float32(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.float32:
        return values
    return cast(values.T, "float32").T if values.flags.f_contiguous else cast(values, "float32")


def spans(length: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `step` elements that together cover the length."""
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


def band_spans(height: int, width: int, elements: int | None = None) -> Iterator[slice]:
    return spans(height, max(1, (elements or BAND_ELEMENTS) // max(1, width)))


class ShardedVariable:
    """A variable, seen as one matrix for each IPU that holds a shard of it. A vector counts as a matrix of one row."""

    def __init__(self, stored: LazyArray, is_vector: bool) -> None:
        self.name = stored.name
        self.dtype = stored.dtype
        self.is_vector = is_vector
        self.height = 1 if is_vector else stored.shape[-2]
        self.width = stored.flat_shape[1]
        self.replicas = math.prod(stored.shape) // (self.height * self.width)
        self._stored = stored

    def rows(self, replica: int, rows: slice) -> np.ndarray:
        first = replica * self.height
        return self._stored.block(slice(first + rows.start, first + rows.stop), ALL)

    def bands(self, replica: int, elements: int | None = None, share: slice = ALL) -> Iterator[Band]:
        """Read one shard of the matrix in pieces. Threads can divide the pieces by each passing a different `share`."""
        if self._stored.is_column_major and not self.is_vector:
            own_rows = slice(replica * self.height, (replica + 1) * self.height)
            for columns in list(band_spans(self.width, self.height, elements))[share]:
                yield Band(slice(0, self.height), columns, self._stored.block(own_rows, columns))
        else:
            for rows in list(band_spans(self.height, self.width, elements))[share]:
                yield Band(rows, slice(0, self.width), self.rows(replica, rows))


class GraphVariables:
    """A session's variables, as a forward pass reads them. Their names have no `fwd.` prefix.

    Shards are numbered i * tp2 + j, where i is the index along `tp` and j is the index along `tp2`.
    """

    def __init__(self, stored: Mapping[str, LazyArray], feature_blocks: int) -> None:
        self.stored = stored
        self.feature_blocks = feature_blocks

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def parts(self, name: str) -> tuple[str, ...]:
        """Return the names of the arrays that store this variable. A 4-bit weight has three, and any other has one."""
        return (name,)

    def matrix(self, name: str) -> ShardedVariable:
        return ShardedVariable(self.stored[name], is_vector=False)

    def vector(self, name: str) -> ShardedVariable:
        return ShardedVariable(self.stored[name], is_vector=True)

    def as_rows(self, name: str) -> np.ndarray:
        """Read a small variable in float32 as a matrix. A sharded vector gives one row for each shard."""
        return as_float32(self.stored[name].block(ALL, ALL))

    def whole(self, name: str) -> np.ndarray:
        """Read a sharded vector in float32, with its shards joined."""
        return self.as_rows(name).flatten()


@lru_cache(maxsize=None)
def _codes_of_words() -> np.ndarray:
    """Return a table that unpacks each 16-bit word into four 4-bit weights. The first is in the top four bits."""
    words = np.arange(2**16)
    return np.stack([(words >> shift) & 0xF for shift in (12, 8, 4, 0)], axis=1).astype(np.float32)


class CodedVariable(ShardedVariable):
    """A 4-bit weight, which is stored as codes, scales and biases, and is decoded as it is read."""

    def __init__(self, codes: LazyArray, scale: LazyArray, bias: LazyArray, groups_inputs: bool) -> None:
        self._lines, self._groups, words = codes.shape[-3:]
        self._parts = codes, scale, bias
        self.name = codes.name
        self.dtype = scale.dtype
        self.is_vector = False
        self.group = 4 * words
        self.groups_inputs = groups_inputs
        grouped = self._groups * self.group
        self.height, self.width = (grouped, self._lines) if groups_inputs else (self._lines, grouped)
        self.replicas = codes.flat_shape[0] // (self._lines * self._groups)

    def bands(self, replica: int, elements: int | None = None, share: slice = ALL) -> Iterator[Band]:
        grouped = slice(0, self._groups * self.group)
        for lines in list(band_spans(self._lines, grouped.stop, elements))[share]:
            values = self._decode(replica, lines)
            yield Band(grouped, lines, values.T) if self.groups_inputs else Band(lines, grouped, values)

    def _decode(self, replica: int, lines: slice) -> np.ndarray:
        first = replica * self._lines
        groups = slice((first + lines.start) * self._groups, (first + lines.stop) * self._groups)
        words, scale, bias = (part.block(groups, ALL) for part in self._parts)
        codes = _codes_of_words().take(words, axis=0).reshape(-1, self.group)
        # Each step is rounded to the session's dtype.
        scaled = as_float32(cast(codes * as_float32(scale), self.dtype))
        values = cast(scaled + as_float32(bias), self.dtype)
        return values.reshape(lines.stop - lines.start, -1)


class CodedVariables(GraphVariables):
    """The variables of a session whose weights are quantised to 4 bits, which are decoded as they are read."""

    def __init__(self, stored: Mapping[str, LazyArray], groups_inputs: Callable[[str], bool]) -> None:
        super().__init__(stored, feature_blocks=1)
        self._groups_inputs = groups_inputs

    def parts(self, name: str) -> tuple[str, ...]:
        return (name,) if name in self else tuple(name + suffix for suffix in SUFFIXES)

    def matrix(self, name: str) -> ShardedVariable:
        if name in self:
            return super().matrix(name)
        codes, scale, bias = (self.stored[part] for part in self.parts(name))
        return CodedVariable(codes, scale, bias, self._groups_inputs(name))
