"""The unsharded model: a model's weights as whole, unpadded (in, out) matrices, whatever form they came from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable, Mapping, Sequence

from gptmap.formats.sharded.shards import Shards
from gptmap.formats.source_file import SourceFile
from gptmap.model.config import ModelConfig
from gptmap.model.edits import Edits
from gptmap.model.table import Layout, Role, Weight
from gptmap.tensors.matrix import ConstantMatrix, Matrix


@dataclass(frozen=True)
class AdamState:
    """Adam's moments and step counts for each weight of a model."""

    first: Mapping[str, Matrix]
    second: Mapping[str, Matrix]
    steps: Mapping[str, float]
    dtypes: tuple[str, str] = ("float32", "float32")
    groups: Sequence[Mapping[str, object]] = ()  # hyperparameters of the matrices and of the rest, if known
    run_steps: int | None = None  # the training script's own count, which includes the steps that it skipped
    is_mixed: bool = False  # the step counts differ because the variables come from two saves

    @classmethod
    def fresh(cls, weights: Mapping[str, Matrix]) -> AdamState:
        zeros = {key: ConstantMatrix(matrix.shape) for key, matrix in weights.items()}
        return cls(zeros, zeros, dict.fromkeys(weights, 0.0))

    @property
    def step(self) -> int:
        return int(max(self.steps.values()))


@dataclass(frozen=True)
class Origin:
    """The files that a model is read from.

    A conversion must not overwrite them, and they must not change while it runs.
    """

    files: tuple[SourceFile, ...] = ()
    folder: Path | None = None
    in_memory: bool = False
    torch_files: tuple[SourceFile, ...] = ()  # those of the weights' files that are in torch's format
    shards: Shards | None = None  # if it is a sharded save
    has_headers: bool = True  # if not, its tensors are only what its config implies

    def including(self, *files: SourceFile) -> Origin:
        return replace(self, files=(*self.files, *files))

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()


@dataclass(frozen=True)
class Model:
    """A model's config and its lazy weights, with its optimizer state and its tokenizer's files."""

    config: ModelConfig
    layout: Layout  # decides which heads it has
    weights: Mapping[str, Matrix]  # by Weight.key; a vector is one row
    names: Mapping[str, str] = field(default_factory=dict)  # what the source calls each key
    adam: AdamState | None = None
    origin: Origin = field(default_factory=Origin)
    tokenizer_files: Mapping[str, Path] = field(default_factory=dict)  # the tokenizer and generation settings
    training_files: Mapping[str, Path] = field(default_factory=dict)
    checks: tuple[Callable[[], object], ...] = ()  # those that read weights: run before writing, and not in a dry run
    was_float16_state: bool = False  # it comes from a PopXL state in float16
    has_trained_bias_rows: bool = False  # its QKV biases are still the stock graph's rows, as they were read

    @property
    def table(self) -> list[Weight]:
        """The name, dimensions and purpose of each of the model's weights. Unused variables are left out."""
        weights = self.config.model_type.table.weights(self.layout, self.config.sizes["layers"])
        return [weight for weight in weights if weight.role is not Role.UNUSED]

    @property
    def edits(self) -> Edits[Model]:
        return self.config.model_type.application.edits

    @property
    def hf_class(self) -> str:
        return self.config.model_type.hf_class(self.layout)

    def matrix_of(self, role: Role) -> Matrix | None:
        """Return the weight with a certain purpose, such as the embedding or the score head, if there is one."""
        return next((self.weights.get(weight.key) for weight in self.table if weight.role is role), None)

    def with_weights(self, changed: Mapping[str, Matrix]) -> Model:
        return replace(self, weights={**self.weights, **changed})

    def with_fresh_adam(self) -> Model:
        return replace(self, adam=AdamState.fresh(self.weights))

    def with_check(self, check: Callable[[], object]) -> Model:
        return replace(self, checks=(*self.checks, check))

    def run_checks(self) -> None:
        for check in self.checks:
            check()
