"""Whether two models are the same."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from typing import Mapping, NamedTuple, Union, cast

from gptmap.api.popxl_source import CheckpointOptions, PopxlLike, PopxlSource, open_popxl
from gptmap.errors import GptmapError, option, os_errors
from gptmap.execution.executor import Executor
from gptmap.execution.steps import Step
from gptmap.formats.stored import ArraySpec
from gptmap.huggingface.configs import FoundConfig, read_config
from gptmap.huggingface.hub import check_no_revision, local_path, waiting_once
from gptmap.huggingface.source import NoConfigError, SourceOptions, open_source
from gptmap.huggingface.state_dict import HfStateDict, check_keys, fullest_layout, hf_tensors, without_score_bias
from gptmap.huggingface.tensor_names import IgnoreGlobs, PrefixError
from gptmap.ipu.checkpoint import NoShapesError, has_headerless_files, has_manifest, is_popxl
from gptmap.ipu.session import Session
from gptmap.kinds import (
    ConfigLike,
    Globs,
    GraphName,
    PathLike,
    TorchLike,
    options_of,
)
from gptmap.model.config import ModelConfig, ModelType
from gptmap.model.logical import Model
from gptmap.model.table import Layout, Role, Task
from gptmap.tensors.matrix import ArrayMatrix, Matrix
from gptmap.tensors.statistics import MatrixDistance, compare

DiffInput = Union[TorchLike, Session]
OpenedSide = Union[HfStateDict, PopxlSource]


@os_errors()
@waiting_once()
def diff(
    a: TorchLike | Session,
    b: TorchLike | Session,
    *,
    tolerance: float | None = None,
    config: ConfigLike | None = None,
    revision: str | None = None,
    prefix: str | None = None,
    ignore: Globs | None = None,
    adapter: PathLike | None = None,
    app_config: PathLike | None = None,
    preset: str | None = None,
    from_tp: int | None = None,
    from_tp2: int | None = None,
    graph: GraphName | None = None,
    jobs: int | None = None,
) -> Difference:
    """Compare the weights of two models, whatever form each has.

    Each pair of tensors is cast to the narrower of its two dtypes. Shards and padding do not count. A side without a
    config takes `config` or `app_config`, or else the other side's.

    Args:
        a: A Hugging Face model in any form that `to_ipu` takes, a PopXL checkpoint's folder, or a live session.
        b: The same. Changes are relative to `a`.
        tolerance: Count a tensor as equal if its relative change is at most this.
        config: The config of a side that has none: a path, a Hub id, a dict or a transformers config.
        revision: A branch, tag or commit, for a side that is on the Hub. Of two such sides, it is `b`'s.
        prefix: Take the model under this name, in each Hugging Face side that has one.
        ignore: Globs of tensors to drop, such as a value head's.
        adapter: A PEFT LoRA adapter to merge into the Hugging Face side. Of two such sides, it is `b`'s.
        app_config: In place of `config`, the YAML file of the application that saved the checkpoint.
        preset: The name of its preset. It may be left out if only one fits the shapes.
        from_tp: The degree of headerless files that come without gptmap.json.
        from_tp2: Their second degree.
        graph: Which two-dimensional graph the checkpoint is for, where neither its shapes nor gptmap.json show that.
        jobs: How many threads to use. Default: one for each core, up to 16.

    Returns:
        The relative change of each tensor. It is true if the models are equal.

    Raises:
        MismatchError: The tensors are not those that the config describes.
        GptmapError: The input or an option is wrong, or the two are of different families.

    >>> import gptmap
    >>> start = gptmap.init("demo_model", "start", tp=2).path
    >>> model = gptmap.to_hf(start, "model").path
    >>> gptmap.diff(start, model).equal
    True
    >>> gptmap.diff(start, gptmap.init("demo_model", "other", tp=1, seed=7).path).equal
    False
    """
    arguments = dict(locals())
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise GptmapError(f"{option('tolerance', tolerance)} must be a number, and cannot be negative.")
    checkpoint_options = options_of(CheckpointOptions, arguments, salvage=True)
    first, second = _SideOpener(a, b, checkpoint_options, options_of(SourceOptions, arguments, config=None)).open_both()
    model_type, other = _config(first).model_type, _config(second).model_type
    if other is not model_type:
        raise GptmapError(f"One side is a {model_type.title}, and the other a {other.title}.")
    sides = _side(first, second), _side(second, first)
    difference = _compare_sides(*sides, _saved_names(model_type, *sides), tolerance, jobs)
    for opened in (first, second):
        opened.origin.check_unchanged()
    return difference


def _config(opened: OpenedSide) -> ModelConfig:
    return opened.config if isinstance(opened, HfStateDict) else opened.known_config()


def _side(opened: OpenedSide, other: OpenedSide) -> DiffSide:
    if isinstance(opened, HfStateDict):
        return _side_of_source(opened)
    opened.check_possible()
    model, sharding = opened.read()
    model.run_checks()
    # Hugging Face's classifier has the score bias folded in, and another checkpoint has it as it is.
    is_against_export = isinstance(other, HfStateDict) and bool(other.config.classes)
    if is_against_export:
        model = without_score_bias(model, "float32")
    return _side_of_model(model, sharding.dtype, with_score_bias=not is_against_export)


class _SideOpener:
    """Gives each option to the side that it is meant for."""

    def __init__(self, a: DiffInput, b: DiffInput, options: CheckpointOptions, source_options: SourceOptions) -> None:
        self._inputs, self._hints = (a, b), options
        self._globs = IgnoreGlobs(source_options.ignore)
        self._source_options = replace(source_options, shared_globs=self._globs)
        self._hf_sides = [index for index, side in enumerate(self._inputs) if not is_popxl(side)]
        self._hub_sides = [index for index in self._hf_sides if _is_on_hub(self._inputs[index])]
        self._prefix_errors: dict[int, PrefixError] = {}
        self._refuse_unused_options()
        self._given = None if options.config is None else read_config(options.config)

    def open_both(self) -> tuple[OpenedSide, OpenedSide]:
        first = self._open_alone(0)
        second = self._open(1, lender=first)
        first = first or self._open(0, lender=second)
        if self._hf_sides and len(self._prefix_errors) == len(self._hf_sides):
            raise self._prefix_errors[self._hf_sides[0]]
        self._globs.warn_of_unused()
        return first, second

    def _refuse_unused_options(self) -> None:
        if not self._hf_sides:
            self._source_options.refuse_for_popxl()
        if len(self._hf_sides) == len(self._inputs):
            self._hints.refuse_for_hugging_face()
        if not self._hub_sides:
            check_no_revision(self._source_options.revision)

    def _open_alone(self, index: int) -> OpenedSide | None:
        """Open one side by itself. Return None if it needs the other side's config."""
        try:
            opened = self._open(index, lender=None)
        except (NoConfigError, NoShapesError):
            return None
        return opened if opened.config else None

    def _open(self, index: int, lender: OpenedSide | None) -> OpenedSide:
        lent = _lent_config(lender) if lender else None
        if index in self._hf_sides:
            return self._open_hugging_face(index, self._given or lent)
        return open_popxl(cast(PopxlLike, self._inputs[index]), self._hints_for(index, lent))

    def _hints_for(self, index: int, lent: FoundConfig | None) -> CheckpointOptions:
        source, other = self._inputs[index], self._inputs[1 - index]
        if has_manifest(source):
            return CheckpointOptions(graph=self._hints.graph, salvage=True)
        options = replace(self._hints, config=self._given, fallback_config=lent)
        if has_headerless_files(other) and not has_headerless_files(source):
            return replace(options, from_tp=None, from_tp2=None)
        return options

    def _open_hugging_face(self, index: int, fallback: FoundConfig | None) -> HfStateDict:
        source, options = cast(TorchLike, self._inputs[index]), replace(self._source_options, fallback_config=fallback)
        if index != self._hf_sides[-1]:
            options = replace(options, adapter=None)
        if index not in self._hub_sides[-1:]:
            options = replace(options, revision=None)
        try:
            return open_source(source, options)
        except PrefixError as error:  # the prefix may be meant for the other side
            self._prefix_errors[index] = error
            return open_source(source, replace(options, prefix=None))


def _is_on_hub(source: DiffInput) -> bool:
    return isinstance(source, (str, os.PathLike)) and local_path(source) is None


def _lent_config(opened: OpenedSide) -> FoundConfig | None:
    companions = opened.companions if isinstance(opened, HfStateDict) else opened.state.companions
    return FoundConfig(opened.config, companions) if opened.config else None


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


class TypedMatrix(NamedTuple):
    matrix: Matrix
    dtype: str


class DiffSide(NamedTuple):
    tensors: Mapping[str, TypedMatrix]  # without the family's prefix
    layout: Layout


def _side_of_source(source: HfStateDict) -> DiffSide:
    model_type, layout = source.config.model_type, fullest_layout(source)
    check_keys(source, layout)
    names = list(model_type.table.hf_shapes(layout, source.config.sizes))
    tensors = {name: TypedMatrix(ArrayMatrix(stored), stored.dtype) for name, stored in source.tensors.items()}
    head, embedding = model_type.conventions.head, tensors[model_type.embedding_name]
    if model_type.head_is_tied and head in tensors and not _change(head, embedding, tensors[head]).equal:
        names.append(head)  # it is more than the embedding's other name
    return DiffSide({name: tensors[name] for name in names}, layout)


def _side_of_model(model: Model, dtype: str, with_score_bias: bool) -> DiffSide:
    matrices = hf_tensors(model, model.weights)
    names = model.config.model_type.table.hf_shapes(model.layout, model.config.sizes)
    tensors = {name: TypedMatrix(matrices[name], dtype) for name in names}
    for weight in model.table:
        if weight.role is Role.SCORE_BIAS and with_score_bias:
            tensors[weight.key] = TypedMatrix(model.weights[weight.key], dtype)
    return DiffSide(tensors, model.layout)


def _compare_sides(
    a: DiffSide, b: DiffSide, names: Mapping[str, str], tolerance: float | None, jobs: int | None
) -> Difference:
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


def _saved_names(model_type: ModelType, *sides: DiffSide) -> dict[str, str]:
    """What a Hugging Face file calls each tensor. It has the family's prefix if either side has a head."""
    has_head = any(side.layout.task is not Task.BARE for side in sides)
    names = {name: model_type.saved_name(name, has_head) for side in sides for name in side.tensors}
    in_no_file = (param.ipu for side in sides for param in side.layout.head if param.role is Role.SCORE_BIAS)
    return {**names, **{name: name for name in in_no_file}}


def _change(name: str, a: TypedMatrix, b: TypedMatrix) -> TensorChange:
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


def _narrowest_dtypes(a: TypedMatrix, b: TypedMatrix) -> list[str]:
    """Neither of the two 16-bit dtypes holds the other, so a copy in either counts as equal."""
    return [dtype for dtype in ("float16", "bfloat16") if dtype in (a.dtype, b.dtype)] or ["float32"]


def _relative(comparison: MatrixDistance) -> float:
    squared_norm, squared_difference, equal = comparison
    if equal:
        return 0.0
    if not math.isfinite(squared_norm + squared_difference):
        return math.nan
    return math.sqrt(squared_difference / squared_norm) if squared_norm else math.inf
