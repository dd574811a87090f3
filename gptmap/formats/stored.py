"""Arrays that are read a block at a time, wherever they lie."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from gptmap.errors import GptmapError
from gptmap.formats.source_file import SourceFile

FLOATS = ("float16", "bfloat16", "float32", "float64")
ALL = slice(None)


@dataclass(frozen=True)
class ArraySpec:
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * storage_dtype(self.dtype).itemsize

    @property
    def flat_shape(self) -> tuple[int, int]:
        """The shape as a matrix: the last axis gives the columns, and all others the rows."""
        return math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


def storage_dtype(name: str) -> np.dtype:
    return np.dtype("uint16" if name == "bfloat16" else name)


class Stored(ArraySpec, ABC):
    """An array whose values have not been read yet."""

    @abstractmethod
    def block(self, rows: slice, columns: slice) -> np.ndarray:
        """Part of the flattened array, possibly a view of the original. bfloat16 comes as float32."""

    def read(self) -> np.ndarray:
        return self.block(ALL, ALL).reshape(self.shape)


class MemoryArray(Stored):
    def __init__(self, name: str, array: np.ndarray) -> None:
        super().__init__(name, array.shape, array.dtype.name)
        self._array = array

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._array.reshape(self.flat_shape)[rows, columns]


class FileArray(Stored):
    """C-order bytes at an offset in a file."""

    def __init__(self, spec: ArraySpec, file: SourceFile, offset: int = 0) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self.file, self.offset = file, offset

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        with self.file.open() as file:
            values = map_rows(file, self.offset, self, rows)[:, columns]
        if self.dtype == "bfloat16":
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values


def map_rows(file: IO[Any], offset: int, spec: ArraySpec, rows: slice) -> np.ndarray:
    """Map only these rows. Mapped pages count as resident memory, and are released with the result."""
    height, width = spec.flat_shape
    start, stop, _ = rows.indices(height)
    dtype = storage_dtype(spec.dtype)
    begin, count = offset + start * width * dtype.itemsize, (stop - start) * width
    slack = begin % mmap.ALLOCATIONGRANULARITY
    try:
        window = mmap.mmap(file.fileno(), slack + count * dtype.itemsize, prot=mmap.PROT_READ, offset=begin - slack)
    except ValueError as error:
        raise GptmapError(f"{file.name} is truncated: it ends within {spec.name}.") from error
    return np.frombuffer(window, dtype, count, slack).reshape(-1, width)
