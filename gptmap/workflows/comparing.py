"""Two models side by side, tensor by tensor, under Hugging Face's names."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Mapping, NamedTuple

from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.disassembling import hf_tensors
from gptmap.huggingface.key_check import check_keys, fullest_layout
from gptmap.huggingface.regularising import Source
from gptmap.model.architecture import Architecture
from gptmap.model.layout import Layout, Task
from gptmap.model.logical import Model
from gptmap.model.rows import Role
from gptmap.running.executor import Executor
from gptmap.running.steps import Step
from gptmap.tensors.matrix import Leaf, Matrix
from gptmap.tensors.statistics import Comparison, compare


@dataclass(frozen=True)
class TensorChange:
    """How one tensor differs between two models.

    Attributes:
        name: Its Hugging Face name.
        relative: ‖B - A‖ / ‖A‖, after both are cast to `dtype`. If the shapes differ, it is of the part that both
            have. It is infinite if only A is all zeros, and NaN if they differ and either is not finite.
        equal: Whether shapes and values are the same.
        dtype: The narrower of the two sides' dtypes.
        shapes: A's and B's, as matrices, if they differ.
    """

    name: str
    relative: float
    equal: bool
    dtype: str
    shapes: tuple[tuple[int, int], tuple[int, int]] | None = None

    def is_within(self, tolerance: float | None) -> bool:
        """Whether it is equal, or has one shape and at most this relative change."""
        return self.equal or (tolerance is not None and not self.shapes and self.relative <= tolerance)


@dataclass(frozen=True)
class Difference:
    """What `diff` found. It is true if the models are equal.

    Attributes:
        equal: Whether both sides have the same tensors, and each is equal or within the tolerance.
        tensors: Those that both sides have, in the model's order.
        only_in_a: The names that B lacks.
        only_in_b: The names that A lacks.
        tolerance: The largest relative change that counted as equal, if one was given.
    """

    equal: bool
    tensors: tuple[TensorChange, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    tolerance: float | None

    def __bool__(self) -> bool:
        return self.equal


class Tensor(NamedTuple):
    matrix: Matrix
    dtype: str


class Side(NamedTuple):
    tensors: Mapping[str, Tensor]  # without the family's prefix
    layout: Layout


def side_of_source(source: Source) -> Side:
    architecture, layout = source.config.architecture, fullest_layout(source)
    check_keys(source, layout)
    names = list(architecture.table.hf_shapes(layout, source.config.sizes))
    tensors = {name: Tensor(Leaf(stored), stored.dtype) for name, stored in source.tensors.items()}
    head, embedding = architecture.conventions.head, tensors[architecture.embedding_name]
    if architecture.head_is_tied and head in tensors and not _change(head, embedding, tensors[head]).equal:
        names.append(head)  # it is more than the embedding's other name
    return Side({name: tensors[name] for name in names}, layout)


def side_of_model(model: Model, dtype: str, with_score_bias: bool) -> Side:
    matrices = hf_tensors(model, model.weights)
    names = model.config.architecture.table.hf_shapes(model.layout, model.config.sizes)
    tensors = {name: Tensor(matrices[name], dtype) for name in names}
    for weight in model.table:
        if weight.role is Role.SCORE_BIAS and with_score_bias:
            tensors[weight.key] = Tensor(model.weights[weight.key], dtype)
    return Side(tensors, model.layout)


def difference_of(a: Side, b: Side, names: Mapping[str, str], tolerance: float | None, jobs: int | None) -> Difference:
    changes: dict[str, TensorChange] = {}
    shared = [name for name in a.tensors if name in b.tensors]

    def measure(step: Step) -> None:
        name = step.source
        changes[name] = _change(names[name], a.tensors[name], b.tensors[name])

    matrices = {name: a.tensors[name].matrix for name in shared}
    steps = [Step.plain(name, matrix, ArraySpec(name, matrix.shape, "float32")) for name, matrix in matrices.items()]
    Executor(jobs).run(steps, measure)
    only_in_a = tuple(names[name] for name in a.tensors if name not in b.tensors)
    only_in_b = tuple(names[name] for name in b.tensors if name not in a.tensors)
    tensors = tuple(changes[name] for name in shared)
    equal = not only_in_a and not only_in_b and all(change.is_within(tolerance) for change in tensors)
    return Difference(equal, tensors, only_in_a, only_in_b, tolerance)


def saved_names(architecture: Architecture, *sides: Side) -> dict[str, str]:
    """What a Hugging Face file calls each tensor. It has the family's prefix if either side has a head."""
    has_head = any(side.layout.task is not Task.BARE for side in sides)
    names = {name: architecture.saved_name(name, has_head) for side in sides for name in side.tensors}
    in_no_file = (param.ipu for side in sides for param in side.layout.head if param.role is Role.SCORE_BIAS)
    return {**names, **{name: name for name in in_no_file}}


def _change(name: str, a: Tensor, b: Tensor) -> TensorChange:
    shapes = None if a.matrix.shape == b.matrix.shape else (a.matrix.shape, b.matrix.shape)
    height, width = map(min, zip(a.matrix.shape, b.matrix.shape))
    changes = []
    for dtype in _narrowest_dtypes(a, b):
        comparison = compare(a.matrix[:height, :width], b.matrix[:height, :width], dtype)
        change = TensorChange(name, _relative(comparison), comparison.equal and not shapes, dtype, shapes)
        if comparison.equal:
            return change
        changes.append(change)
    return changes[0]


def _narrowest_dtypes(a: Tensor, b: Tensor) -> list[str]:
    """Neither of the two 16-bit dtypes holds the other, so a copy in either counts as equal."""
    return [dtype for dtype in ("float16", "bfloat16") if dtype in (a.dtype, b.dtype)] or ["float32"]


def _relative(comparison: Comparison) -> float:
    squared_norm, squared_difference, equal = comparison
    if equal:
        return 0.0
    if not math.isfinite(squared_norm + squared_difference):
        return math.nan
    return math.sqrt(squared_difference / squared_norm) if squared_norm else math.inf
