"""The logical model: unpadded, unsharded (in, out) matrices. Every source presents it, every destination takes it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from gptmap.formats.source_file import SourceFile
from gptmap.model.config import ModelConfig
from gptmap.model.table import Layout, Weight
from gptmap.tensors.matrix import Full, Matrix


@dataclass(frozen=True)
class Adam:
    """Optimizer state, under the keys of the weights."""

    first: Mapping[str, Matrix]
    second: Mapping[str, Matrix]
    steps: Mapping[str, float]
    dtypes: tuple[str, str] = ("float32", "float32")
    groups: Sequence[Mapping[str, Any]] = ()  # hyperparameters of the decayed weights and of the rest, if known

    @classmethod
    def fresh(cls, weights: Mapping[str, Matrix]) -> Adam:
        zeros = {key: Full(matrix.shape) for key, matrix in weights.items()}
        return cls(zeros, zeros, dict.fromkeys(weights, 0.0))

    @property
    def step(self) -> int:
        return int(max(self.steps.values()))


@dataclass(frozen=True)
class Origin:
    """Where a model is read from: what an output must not replace, and what must not change under a run."""

    files: tuple[SourceFile, ...] = ()
    folder: Path | None = None
    reading: str = ""  # what else decides how the files are understood
    in_memory: bool = False

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    layout: Layout  # decides which heads it has
    weights: Mapping[str, Matrix]  # by Weight.key; a vector is one row
    names: Mapping[str, str] = field(default_factory=dict)  # what the source calls each key
    adam: Adam | None = None
    origin: Origin = field(default_factory=Origin)
    tokenizer: Mapping[str, Path] = field(default_factory=dict)
    training_files: Mapping[str, Path] = field(default_factory=dict)
    checks: tuple[Callable[[], None], ...] = ()  # those that read weights: run before writing, and not in a dry run

    @property
    def table(self) -> list[Weight]:
        return self.config.architecture.weights(self.layout, self.config.sizes.layers)

    def run_checks(self) -> None:
        for check in self.checks:
            check()
