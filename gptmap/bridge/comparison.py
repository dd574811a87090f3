"""Comparing the tensors and the settings of two opened models, for `diff`."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple

import numpy as np

from gptmap.errors import GptmapError
from gptmap.execution.executor import Executor
from gptmap.execution.steps import Step
from gptmap.formats.stored import ArraySpec, LazyArray
from gptmap.graphs.variables import band_spans
from gptmap.huggingface.answers import ModelSettings, differing_answers
from gptmap.huggingface.assembly import hf_tensors
from gptmap.huggingface.key_check import check_keys
from gptmap.huggingface.state_dict import HfStateDict, fullest_layout
from gptmap.huggingface.tokenizer_difference import tokenizer_difference
from gptmap.model.config import HeadTie, ModelConfig, ModelType
from gptmap.model.dims import Mesh
from gptmap.model.table import Layout, Role, Task
from gptmap.model.unsharded import Model
from gptmap.results.difference import Difference, TensorChange
from gptmap.tensors.kernels import tolerating_non_finite
from gptmap.tensors.matrix import ArrayMatrix, Matrix, concat
from gptmap.tensors.statistics import MatrixDistance, compare

LAST_BIT = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # as a share of the value
SMALLEST_NORMAL_HALF = 2.0**-14


class TypedMatrix(NamedTuple):
    matrix: Matrix
    dtype: str
    fold_sensitivity: Matrix | None = None  # if it was folded for the comparison
    has_bias_rows: bool = False  # it is a vector, of which the stock graph has several different rows


class DiffSide(NamedTuple):
    """One of the two models that `diff` compares, with its tensors under transformers' names."""

    tensors: Mapping[str, TypedMatrix]  # without the family's prefix
    layout: Layout
    config: ModelConfig
    tokenizer_files: Mapping[str, Path]
    denies_its_tie: bool = False  # its config ties two tensors that differ
    states_answers: bool = True  # its config has the model's labels and special tokens


def side_of_source(source: HfStateDict) -> DiffSide:
    model_type = source.config.model_type
    layout = fullest_layout(source)
    check_keys(source, layout)
    names = list(model_type.table.hf_shapes(layout, source.config.sizes))
    tensors = {name: _typed(stored) for name, stored in source.tensors.items()}
    head = model_type.conventions.head
    embedding = tensors[model_type.embedding_name]
    says_tied = source.config.is_tied and model_type.conventions.tie is HeadTie.WHILE_EQUAL
    is_stored = head in tensors and head not in source.implied
    head_differs = (model_type.head_is_tied or says_tied) and is_stored and not _are_equal(embedding, tensors[head])
    if head_differs and model_type.head_is_tied:
        names.append(head)  # it is more than the embedding's other name
    for name, copies in source.copies.items():
        odd = {copy.name: _typed(copy) for copy in copies if not _are_equal(tensors[name], _typed(copy))}
        tensors.update(odd)
        names += odd
    compared = {name: tensors[name] for name in names}
    return DiffSide(compared, layout, source.config, source.tokenizer_files, says_tied and head_differs)


def _typed(stored: LazyArray) -> TypedMatrix:
    return TypedMatrix(ArrayMatrix(stored), stored.dtype)


def _are_equal(a: TypedMatrix, b: TypedMatrix) -> bool:
    return _change("", a, b)[0].equal


def side_of_model(model: Model, dtype: str, with_score_bias: bool) -> DiffSide:
    matrices = hf_tensors(model, model.weights)
    names = model.config.model_type.table.hf_shapes(model.layout, model.config.sizes)
    tensors = {name: TypedMatrix(matrices[name], dtype) for name in names}
    for weight in model.table:
        if weight.role is Role.SCORE_BIAS and with_score_bias:
            tensors[weight.key] = TypedMatrix(model.weights[weight.key], dtype)
    return DiffSide(tensors, model.layout, model.config, model.tokenizer_files)


def folded(side: DiffSide, model: Model, mesh: Mesh) -> DiffSide:
    """Apply the stock graph's fold to a model, so that `diff` can compare it with a checkpoint for that graph.

    A model that cannot be folded is returned unchanged.
    """
    stock_graph = model.edits.stock_graph
    sizes = model.config.sizes
    if stock_graph is None or sizes["heads"] % mesh.tp or sizes["hidden"] % mesh.tp2:
        return side
    try:
        bounds = stock_graph.fold_sensitivity(model, mesh)
        model = stock_graph.without_bias_rows(stock_graph.with_bias_rows(model, mesh), mesh)
        matrices = hf_tensors(replace(model, layout=model.config.model_type.layout_for(Task.BARE)), model.weights)
        for name in bounds:
            matrices[name][:1, :].read("float32")  # a layer that cannot be folded says so now
    except GptmapError:
        return side
    changed = {name: TypedMatrix(matrices[name], side.tensors[name].dtype, bound) for name, bound in bounds.items()}
    return side._replace(tensors={**side.tensors, **changed})


def with_bias_rows(side: DiffSide, biases: Mapping[str, Matrix]) -> DiffSide:
    """Make `diff` compare a stock-graph checkpoint's QKV biases as they are stored.

    That graph keeps several copies of each bias, which an export would average.
    """
    changed = {name: TypedMatrix(bias, side.tensors[name].dtype, has_bias_rows=True) for name, bias in biases.items()}
    return side._replace(tensors={**side.tensors, **changed})


def _differing_settings(a: DiffSide, b: DiffSide) -> Iterator[str]:
    ours = a.config.arithmetic()
    theirs = b.config.arithmetic()
    for key in ours:
        if key in theirs and ours[key] != theirs[key]:
            yield f"{key} is {ours[key]!r} in A and {theirs[key]!r} in B"
    if a.states_answers and b.states_answers:
        for key, in_a, in_b in differing_answers(
            ModelSettings(a.config, a.tokenizer_files), ModelSettings(b.config, b.tokenizer_files)
        ):
            yield f"{key} is {in_a!r} in A and {in_b!r} in B"
    if a.denies_its_tie != b.denies_its_tie:
        yield f"tie_word_embeddings is true in {'A' if a.denies_its_tie else 'B'}, whose head is not its embedding"
    config = a.config if a.config.has_new_tokens else b.config
    if difference := tokenizer_difference(a.tokenizer_files, b.tokenizer_files, config):
        yield f"the tokenizers differ: {difference}"


def compare_sides(a: DiffSide, b: DiffSide, tolerance: float | None, jobs: int | None) -> Difference:
    names = _saved_names(a.config.model_type, a, b)
    settings = tuple(_differing_settings(a, b))
    changes: dict[str, TensorChange] = {}
    distances: dict[str, MatrixDistance] = {}
    shared = [name for name in a.tensors if name in b.tensors]

    def measure(step: Step) -> None:
        name = step.source
        changes[name], distances[name] = _change(names[name], a.tensors[name], b.tensors[name])

    matrices = {name: a.tensors[name].matrix for name in shared}
    steps = [Step.plain(name, matrix, ArraySpec(name, matrix.shape, "float32")) for name, matrix in matrices.items()]
    Executor(jobs).run(steps, measure)
    only_in_a = tuple(names[name] for name in a.tensors if name not in b.tensors)
    only_in_b = tuple(names[name] for name in b.tensors if name not in a.tensors)
    tensors = tuple(changes[name] for name in shared)
    equal = not (only_in_a or only_in_b or settings) and all(change.is_within(tolerance) for change in tensors)
    whole = MatrixDistance(
        sum(distances[name].squared_norm_of_first for name in shared),
        sum(distances[name].squared_norm_of_difference for name in shared if not distances[name].equal),
        equal=all(distances[name].equal for name in shared),
    )
    return Difference(equal, tensors, only_in_a, only_in_b, tolerance, settings, _relative(whole))


def _saved_names(model_type: ModelType, *sides: DiffSide) -> dict[str, str]:
    """Return the name that each compared tensor has in a Hugging Face file.

    The names have a prefix such as `transformer.` if one of the compared models has a head.
    """
    has_head = any(side.layout.task is not Task.BARE for side in sides)
    names = {name: model_type.saved_name(name, has_head) for side in sides for name in side.tensors}
    in_no_file = (param.ipu for side in sides for param in side.layout.head if param.role is Role.SCORE_BIAS)
    return {**names, **{name: name for name in in_no_file}}


def _change(name: str, a: TypedMatrix, b: TypedMatrix) -> tuple[TensorChange, MatrixDistance]:
    """Compare two tensors. Return the result, and the sums of squares from which its relative change was computed."""
    if a.has_bias_rows or b.has_bias_rows:
        a, b = _repeated(a, b.matrix.shape[0]), _repeated(b, a.matrix.shape[0])
    shapes = None if a.matrix.shape == b.matrix.shape else (a.matrix.shape, b.matrix.shape)
    height, width = map(min, zip(a.matrix.shape, b.matrix.shape))
    ours = a.matrix[:height, :width]
    theirs = b.matrix[:height, :width]
    changes = []
    for dtype in _narrowest_dtypes(a, b):
        comparison = compare(ours, theirs, dtype)
        if comparison.equal and not math.isfinite(comparison.squared_norm_of_first):
            comparison = _without_overflow(ours, theirs, comparison)
        elif not comparison.equal and not shapes and _differ_by_rounding(a, b, dtype):
            comparison = comparison._replace(equal=True)
        relative = _relative(comparison)
        change = TensorChange(name, relative, comparison.equal and not shapes, dtype, shapes, not math.isnan(relative))
        if comparison.equal:
            return change, comparison
        changes.append((change, comparison))
    return changes[0]


def _repeated(vector: TypedMatrix, times: int) -> TypedMatrix:
    """Return a matrix in which each row is repeated this many times."""
    rows = [vector.matrix[row : row + 1, :] for row in range(vector.matrix.shape[0]) for _ in range(times)]
    return TypedMatrix(concat(rows), vector.dtype)


def _without_overflow(a: Matrix, b: Matrix, comparison: MatrixDistance) -> MatrixDistance:
    """Mark two matrices as different if one has an infinity where the other has only a large finite value."""
    with tolerating_non_finite():
        pairs = zip(a.bands("float32"), b.bands("float32"))
        return comparison._replace(
            equal=all((np.isfinite(ours) == np.isfinite(theirs)).all() for ours, theirs in pairs)
        )


def _differ_by_rounding(a: TypedMatrix, b: TypedMatrix, dtype: str) -> bool:
    """Whether rounding explains the whole difference between two tensors, at least one of which was folded."""
    sides = [side for side in (a, b) if side.fold_sensitivity is not None]
    if not sides:
        return False
    last_bit = LAST_BIT.get(dtype, float(np.finfo(np.float32).eps))
    with tolerating_non_finite(), np.errstate(all="ignore"):
        for rows in band_spans(*a.matrix.shape):
            ours = a.matrix[rows, :].read("float32")
            theirs = b.matrix[rows, :].read("float32")
            allowed = last_bit * np.maximum(np.abs(ours), SMALLEST_NORMAL_HALF)
            for side in sides:
                if side.dtype in LAST_BIT and side.fold_sensitivity:
                    allowed += LAST_BIT[side.dtype] / 2 * side.fold_sensitivity[rows, :].read("float32")
            if not (np.abs(ours - theirs) <= allowed).all():
                return False
    return True


def _narrowest_dtypes(a: TypedMatrix, b: TypedMatrix) -> list[str]:
    """Return the dtypes in which to compare two tensors.

    For float16 against bfloat16, equality in either one counts.
    """
    return [dtype for dtype in ("float16", "bfloat16") if dtype in (a.dtype, b.dtype)] or ["float32"]


def _relative(comparison: MatrixDistance) -> float:
    squared_norm, squared_difference, equal = comparison
    if equal:
        return 0.0
    if not math.isfinite(squared_norm + squared_difference):
        return math.nan
    return math.sqrt(squared_difference / squared_norm) if squared_norm else math.inf
