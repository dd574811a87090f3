"""Reading safetensors files with that library's own loader, so that a misread by the converter cannot fool both."""

from __future__ import annotations

from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Callable, Iterator

import numpy as np
import safetensors
import torch
from torch import Tensor

from gptmap.formats.diagnosis import damaged
from gptmap.formats.safetensors import read_safetensors, spec_of
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, Stored
from gptmap.graphs.twin import release_of
from gptmap.graphs.variables import band_spans, empty_float32

# Older releases can only map a file, and a truncation while a mapped slice is copied ends the process.
CAN_READ_UNMAPPED = release_of(safetensors.__version__) >= [0, 8]


class LibraryLoader:
    """Opens the files of one source."""

    def __init__(self) -> None:
        # The library reads a whole tensor for any slice of it. Two are kept, since tied halves are compared.
        self._recent = lru_cache(maxsize=2)(lambda load: load())

    def __call__(self, source: SourceFile) -> dict[str, Stored]:
        read_safetensors(source)  # only for its limits, and its words for a damaged file
        with _opened(source) as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            specs = [spec_of(name, part.get_shape(), part.get_dtype()) for name, part in slices.items()]
        return {spec.name: LibraryTensor(spec, source, self._recent) for spec in specs}

    def forget(self) -> None:
        self._recent.cache_clear()


class LibraryTensor(Stored):
    def __init__(self, spec: ArraySpec, source: SourceFile, recent: Callable[[Callable[[], Tensor]], Tensor]) -> None:
        super().__init__(spec.name, spec.shape, spec.dtype)
        self._source, self._recent = source, recent

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        return self._recent(self.load).numpy().reshape(self.flat_shape)[rows, columns].copy()

    def load(self) -> Tensor:
        """The whole tensor in float32, in memory of its own."""
        if CAN_READ_UNMAPPED or len(self.shape) < 2:
            with _opened(self._source) as file:
                tensor: Tensor = file.get_tensor(self.name).to(torch.float32, copy=not CAN_READ_UNMAPPED)
                return tensor
        tensor = empty_float32(self.shape)
        for rows in band_spans(self.shape[0], self.shape[-1]):
            # Mapped pages count as resident memory until the file is closed.
            with _opened(self._source) as file:
                tensor[rows] = file.get_slice(self.name)[rows]
        return tensor


@contextmanager
def _opened(source: SourceFile) -> Iterator[Any]:
    """The library opens the file by name, so the name must lead to the same file before and after."""
    backend = {"backend": "pread"} if CAN_READ_UNMAPPED else {}
    source.check_unchanged()
    try:
        with safetensors.safe_open(str(source.path), "pt", **backend) as file:
            yield file
    except safetensors.SafetensorError as error:
        raise damaged(source.path, error) from error
    finally:  # a change explains any other failure
        source.check_unchanged()
