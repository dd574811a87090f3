"""Descriptions of what a conversion will write, with every name, shape and dtype, made before any weight is read."""

from __future__ import annotations

from concurrent.futures import Executor as Pool
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable, Collection, Generator, Mapping, Sequence

import numpy as np

from gptmap.formats.stored import ArraySpec, Container, array_dtype, storage_dtype
from gptmap.model.unsharded import Origin
from gptmap.tensors.kernels import copy_or_refuse
from gptmap.tensors.matrix import Matrix


@dataclass(frozen=True)
class Step:
    """The work of converting one weight: a matrix to read, and the output arrays to write from it."""

    source: str
    matrix: Matrix
    dtype: str
    targets: tuple[ArraySpec, ...]
    split: str = "whole"
    encode: Callable[[np.ndarray], Sequence[np.ndarray]] | None = None  # a band of rows to a band of each target

    @classmethod
    def plain(cls, source: str, matrix: Matrix, target: ArraySpec, split: str = "whole") -> Step:
        return cls(source, matrix, target.dtype, (target,), split)

    @property
    def nbytes(self) -> int:
        return sum(target.nbytes for target in self.targets)

    @property
    def band_dtype(self) -> str:
        """The dtype in which the weight is read. For bfloat16, which numpy lacks, that is float32."""
        return "float32" if self.dtype == "bfloat16" else self.dtype

    @property
    def is_direct(self) -> bool:
        """Whether the weight can be read straight into the output array, with no further cast or quantisation."""
        return not self.encode and self.band_dtype == self.targets[0].dtype

    def finish(self, band: np.ndarray) -> list[np.ndarray]:
        """Convert some rows of the weight into the matching rows of each output array."""
        arrays = self.encode(band) if self.encode else [band]
        return [self._as_target(array, target.dtype) for array, target in zip(arrays, self.targets)]

    def _as_target(self, array: np.ndarray, dtype: str) -> np.ndarray:
        if array.dtype == array_dtype(dtype):
            return array
        out = np.empty(array.shape, array_dtype(dtype))
        copy_or_refuse(self.source, array, out)
        return out.view(storage_dtype(dtype))


# A check that reads the source on this pool of so many threads. It yields the names of the weights that it reads next,
# so that their steps can run while their bytes are in the system's cache.
ReadingCheck = Callable[[Pool, int], Generator[Collection[str], None, None]]


@dataclass(frozen=True)
class FolderPlan:
    """Everything that goes into one output folder."""

    description: str
    steps: Sequence[Step]
    containers: Sequence[Container]  # between them, they hold every target of the steps
    documents: Mapping[str, bytes | Path] = field(default_factory=dict)  # other files: their bytes, or what to copy
    origin: Origin = field(default_factory=Origin)
    checks: Sequence[Callable[[], object]] = ()  # those that read weights, and so are left out of a dry run
    probe: ReadingCheck | None = None  # it runs beside the steps
    settings: object = None  # whatever else shapes the values, so that a resumed run notices a change
    scripts: tuple[str, ...] | None = None  # the application's scripts that take the folder, if it is a checkpoint

    def extended(self, other: FolderPlan) -> FolderPlan:
        """Return a copy that also lists the files of another `FolderPlan`."""
        return replace(
            self,
            description=f"{self.description}, with {other.description}",
            steps=[*self.steps, *other.steps],
            containers=[*self.containers, *other.containers],
            documents={**self.documents, **other.documents},
            origin=self.origin.including(*other.origin.files),
        )
