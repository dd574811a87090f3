"""A conversion as data: every name, shape and dtype is known before any weight is read."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Mapping, Sequence

import numpy as np

from gptmap.formats.container import Container
from gptmap.formats.stored import ArraySpec
from gptmap.tensors.matrix import Matrix


@dataclass(frozen=True)
class Step:
    """One matrix that becomes one array, or through `encode` several."""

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


@dataclass(frozen=True)
class FolderPlan:
    steps: Sequence[Step]
    containers: Sequence[Container]  # between them, they hold every target of the steps
    documents: Mapping[str, bytes | Path] = field(default_factory=dict)  # other files: their bytes, or what to copy
