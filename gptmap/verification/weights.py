"""Loading the source's tensors for `verify`, one layer at a time.

The files' headers are parsed by the safetensors library, so that `verify` cannot repeat a mistake of gptmap's own
reader.
"""

from __future__ import annotations

import math
import re
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import safetensors
import torch
from torch import Tensor

from gptmap.errors import GptmapError, NotFiniteError
from gptmap.formats.diagnosis import damaged
from gptmap.formats.safetensors import read_safetensors, spec_of
from gptmap.formats.source_file import SourceFile, read_at
from gptmap.formats.stored import ALL, FLOATS, ArraySpec, LazyArray
from gptmap.graphs.variables import BAND_ELEMENTS, band_spans
from gptmap.tensors.computed import LowRankSum, ScaledSum
from gptmap.verification.distributed import DistributedTensor
from gptmap.verification.reference import as_tensor
from gptmap.version import release_of

# Older releases can only map a file, and a truncation while a mapped slice is copied ends the process.
CAN_READ_UNMAPPED = release_of(safetensors.__version__) >= (0, 8)


def empty_float32(shape: tuple[int, ...]) -> Tensor:
    """Allocate a float32 tensor through numpy, which asks for huge pages and so is several times faster to fill."""
    return torch.from_numpy(np.empty(shape, np.float32))


class LibraryLoader:
    """Opens safetensors files with the safetensors library, in place of gptmap's own reader."""

    def __init__(self) -> None:
        # A whole tensor is read for any block of it. Two are kept, since tied halves are compared.
        self._recent = lru_cache(maxsize=2)(lambda load: load())

    def __call__(self, source: SourceFile) -> dict[str, LazyArray]:
        read_safetensors(source)  # only for its limits, and its words for a damaged file
        with _opened(source) as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            specs = [spec_of(name, part.get_shape(), part.get_dtype()) for name, part in slices.items()]
            starts = _starts(file, source.size) if CAN_READ_UNMAPPED else {}
        return {spec.name: LibraryTensor(spec, source, starts.get(spec.name), self._recent) for spec in specs}

    def forget(self) -> None:
        self._recent.cache_clear()


def _starts(file: Any, end: int) -> dict[str, int]:
    """Return the file offset of each tensor. The library guarantees that they are stored in order, with no gaps."""
    starts = {}
    for name in reversed(file.offset_keys()):
        part = file.get_slice(name)
        bits = re.search("[0-9]+", part.get_dtype())  # only BOOL has no number
        end -= math.prod(part.get_shape()) * (int(bits[0]) if bits else 8) // 8
        starts[name] = end
    return starts


class LibraryTensor(LazyArray):
    def __init__(
        self, spec: ArraySpec, source: SourceFile, start: int | None, recent: Callable[[Callable[[], Tensor]], Tensor]
    ) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._source = source
        self._start = start
        self._recent = recent

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._recent(self.load).numpy().reshape(self.flat_shape)[rows, columns].copy()

    def load(self) -> Tensor:
        """Load the whole tensor in float32, into newly allocated memory."""
        if len(self.shape) < 2:
            with _opened(self._source) as file:
                tensor: Tensor = file.get_tensor(self.name).to(torch.float32, copy=True)
                return tensor
        if self._start is not None and self.dtype in FLOATS and self.nbytes:
            return self._read_from(self._start)
        tensor = empty_float32(self.shape)
        for rows in band_spans(self.shape[0], self.shape[-1]):
            # Mapped pages count as resident memory until the file is closed.
            with _opened(self._source) as file:
                tensor[rows] = file.get_slice(self.name)[rows]
        return tensor

    def _read_from(self, start: int) -> Tensor:
        """Read the tensor's bytes from the file at this offset. That is four times as fast as asking safetensors."""
        data = np.empty(self.nbytes, np.uint8)
        with self._source.open() as file:
            if not read_at(file, start, data.data):
                raise damaged(self._source.path, f"it ends within {self.name}")
        stored = torch.from_numpy(data).view(getattr(torch, self.dtype)).view(self.shape)
        return stored if self.dtype == "float32" else empty_float32(self.shape).copy_(stored)


@contextmanager
def _opened(source: SourceFile) -> Iterator[Any]:
    """Open a file with the safetensors library, and check before and after that it has not changed."""
    backend = {"backend": "pread"} if CAN_READ_UNMAPPED else {}
    source.check_unchanged()
    try:
        with safetensors.safe_open(str(source.path), "pt", **backend) as file:
            yield file
    except safetensors.SafetensorError as error:
        raise damaged(source.path, error) from error
    finally:  # a change explains any other failure
        source.check_unchanged()


def load(stored: LazyArray) -> Tensor:
    """Read one of the source's stored tensors into a new float32 torch tensor, which the caller may change."""
    if isinstance(stored, (LibraryTensor, DistributedTensor)):
        return stored.load()
    if isinstance(stored, ScaledSum):
        return load(stored.base).add_(load(stored.update), alpha=stored.scale)
    if isinstance(stored, LowRankSum):
        return _merge(stored)
    flat = empty_float32(stored.flat_shape)
    for rows in band_spans(*stored.flat_shape):
        flat[rows] = as_tensor(stored.block(rows, ALL))
    return flat.view(stored.shape)


def _merge(parts: LowRankSum) -> Tensor:
    """Return a weight with its LoRA update added, computed with torch so that it is independent of the converter."""
    merged = load(parts.base)
    by_output = merged if parts.is_out_in else merged.T
    by_output.addmm_(load(parts.up), load(parts.down), alpha=parts.scale)
    if parts.magnitude is not None:
        norms = torch.cat([by_output[rows].double().norm(dim=1) for rows in band_spans(*by_output.shape)])
        by_output *= (load(parts.magnitude) / norms).float()[:, None]
    return merged


class HeldWeights:
    """A cache of the source's tensors for one layer. Each is loaded on first use, and may be changed in place."""

    def __init__(self, tensors: Mapping[str, LazyArray]) -> None:
        self._tensors = tensors
        self._held: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        if name not in self._held:
            if name not in self._tensors:
                raise GptmapError(f"transformers' model for this config has a tensor {name}, which the source lacks.")
            self._held[name] = load(self._tensors[name])
        return self._held[name]

    def array(self, name: str) -> np.ndarray:
        """Return a tensor as a numpy array that shares its memory."""
        return self(name).numpy()

    def is_merged(self, name: str) -> bool:
        """Whether an adapter changes this tensor."""
        return isinstance(self._tensors[name], (ScaledSum, LowRankSum))

    def rewrite(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """Overwrite some of the source's tensors in memory.

        Return a dict with a mask of each one's changed elements.
        """
        tensors = {name: as_tensor(array) for name, array in arrays.items()}
        changed = {name: tensor != self(name) for name, tensor in tensors.items()}
        self._held.update(tensors)
        return changed

    def round(self, name: str, dtype: str) -> None:
        for part in self._parts(name):
            part.copy_(part.to(getattr(torch, dtype)))

    def check_finite(self, name: str) -> None:
        if not all(torch.isfinite(part).all() for part in self._parts(name)):
            raise NotFiniteError(
                f"{self._tensors[name].name} in the source holds NaN or infinity, so it proves nothing."
            )

    def _parts(self, name: str) -> Sequence[Tensor]:
        return torch.split(self(name).view(-1), BAND_ELEMENTS)
