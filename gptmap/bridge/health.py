"""Checking every value of a checkpoint for signs of a failing run, such as NaN or negative second moments."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Mapping, NamedTuple

import numpy as np

from gptmap.errors import listed
from gptmap.execution.executor import Executor
from gptmap.execution.steps import Step
from gptmap.formats.stored import FLOATS, ArraySpec, LazyArray
from gptmap.ipu.join import Joiner
from gptmap.ipu.sharding import MOMENTS, OPTIM, STEP
from gptmap.ipu.split import constant_steps, offset_steps
from gptmap.model.dims import matrix_shape
from gptmap.model.table import Role, Weight
from gptmap.results.inspection import VariableHealth
from gptmap.tensors.computed import mean_row
from gptmap.tensors.matrix import ArrayMatrix, Matrix
from gptmap.tensors.statistics import ValueCounts, summarise

LARGEST_HALF = float(np.finfo(np.float16).max)
SECOND_MOMENT = "second moment"
OPTIMIZER_KINDS = {MOMENTS[0]: "first moment", MOMENTS[1]: SECOND_MOMENT, STEP: "step"}


class WeightPadding(NamedTuple):
    """The padding rows of one weight."""

    weight: Weight
    joiner: Joiner

    def drift(self) -> float | None:
        """Return the largest difference between the padding and its initial values, or None if there is no padding."""
        sharding = self.joiner.sharding
        if sharding.quantization_of(self.weight):
            return None
        real, padding = self._split(self.joiner.padded_weight(self.weight))
        if padding is None:
            return None
        drifts = _row_distances(padding, np.float32(self.weight.param.fill))
        if drifts.any() and self.weight.role in (Role.WORD_EMBEDDING, Role.HEAD):
            drifts = np.minimum(drifts, _row_distances(padding, mean_row(real, sharding.dtype)))
        return float(drifts.max())

    def zeros_in(self, moment: ArraySpec) -> int:
        _, padding = self._split(self.joiner.padded_moment(self.weight, moment))
        bands = () if padding is None else padding.bands("float32")
        return sum(int(np.count_nonzero(band == 0)) for band in bands)

    def _split(self, matrix: Matrix) -> tuple[Matrix, Matrix | None]:
        """Return the real rows and the padding rows separately. Without a config, no rows count as padding."""
        dims = self.weight.dims
        sizes = self.joiner.sizes
        if sizes is None or not any(dim.align for dim in dims):
            return matrix, None
        real_rows, real_columns = matrix_shape(dims, sizes)
        if dims[-1].align:
            matrix = matrix.T
            real_rows = real_columns
        return matrix[:real_rows, :], matrix[real_rows:, :] if real_rows < matrix.shape[0] else None


def _row_distances(rows: Matrix, expected: np.ndarray | np.float32) -> np.ndarray:
    return np.concatenate([np.abs(band - expected).max(axis=1) for band in rows.bands("float32")])


class Health(NamedTuple):
    variables: tuple[VariableHealth, ...]
    faults: tuple[str, ...]


def health_of_tensors(tensors: Mapping[str, LazyArray], jobs: int | None) -> Health:
    """Look for NaN and infinity in a Hugging Face model, and collect each tensor's statistics."""
    healths = [_health(name, tensors[name], summary) for name, summary in _summaries(tensors, jobs).items()]
    return Health(tuple(healths), tuple(f"{_fault(health)}." for health in healths if health.is_faulty))


def health_of_state(joiner: Joiner, jobs: int | None) -> Health:
    """Look for NaN, infinity and invalid optimizer state in a checkpoint or session, and collect statistics."""
    sharding = joiner.sharding
    variables = joiner.state.variables
    summaries = _summaries({name: variables[name] for name in sharding.variables()}, jobs)
    healths = {name: _health(name, variables[name], summary) for name, summary in summaries.items()}
    _add_padding_drift(healths, joiner)
    if any(joiner.state.steps().values()):
        _add_dead_moments(healths, summaries, joiner)
    shard_counts = sharding.shard_counts()
    faults = [
        f"{_fault(health)}, in {_faulty_shards(name, variables[name], shard_counts.get(name, 1))}."
        for name, health in healths.items()
        if health.is_faulty
    ]
    return Health(tuple(healths.values()), (*faults, *_formula_faults(joiner)))


def _formula_faults(joiner: Joiner) -> Iterator[str]:
    """Check that the variables which are constants, such as attention masks, have the right values."""
    sharding = joiner.sharding
    offsets = [step for weight in sharding.table for step in offset_steps(weight, sharding)]
    constants = constant_steps(sharding) if joiner.sizes else []
    for step in offsets + constants:
        (spec,) = step.targets
        stored = joiner.state.variables[spec.name]
        if not np.array_equal(stored.read().ravel(), step.matrix.read(spec.dtype).ravel()):
            yield f"{stored.name} does not hold the values that its shapes give, so a wrong mapping has written it."


def _summaries(arrays: Mapping[str, LazyArray], jobs: int | None) -> dict[str, ValueCounts]:
    """Count the NaNs, infinities and other special values in each array of floats."""
    steps = [Step.plain(name, ArrayMatrix(array), array) for name, array in arrays.items() if array.dtype in FLOATS]
    summaries: dict[str, ValueCounts] = {}

    def read(step: Step) -> None:
        summaries[step.source] = summarise(arrays[step.source])

    Executor(jobs).run(steps, read)
    return {name: summaries[name] for name in arrays if name in summaries}


def _health(name: str, array: LazyArray, summary: ValueCounts) -> VariableHealth:
    kind = OPTIMIZER_KINDS[name[name.rindex(".") :]] if name.startswith(OPTIM) else "weight"
    largest = summary.largest_magnitude
    return VariableHealth(
        name=array.name,
        kind=kind,
        nans=summary.nans,
        infinities=summary.infinities,
        largest=largest,
        headroom=LARGEST_HALF / largest if largest else None,
        negative=summary.negatives if kind in (SECOND_MOMENT, "step") else None,
    )


def _add_padding_drift(healths: dict[str, VariableHealth], joiner: Joiner) -> None:
    for weight in joiner.sharding.table:
        names = [spec.name for spec in joiner.sharding.weight_specs(weight) if spec.name in healths]
        if not any(healths[name].is_faulty for name in names):
            drift = WeightPadding(weight, joiner).drift()
            healths.update({name: replace(healths[name], padding_drift=drift) for name in names})


def _add_dead_moments(healths: dict[str, VariableHealth], summaries: Mapping[str, ValueCounts], joiner: Joiner) -> None:
    """Count the second moments that are still zero, except in padding and in variables that the graph never uses."""
    for weight in joiner.sharding.table:
        _, second, _ = joiner.sharding.optimizer_specs(weight)
        if weight.role is not Role.UNUSED and not healths[second.name].is_faulty:
            dead = summaries[second.name].zeros - WeightPadding(weight, joiner).zeros_in(second)
            healths[second.name] = replace(healths[second.name], dead=dead)


def _fault(health: VariableHealth) -> str:
    counts = {"NaN": health.nans, "infinite": health.infinities, "negative": health.negative or 0}
    kinds = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"{health.name} has {kinds} {'value' if sum(counts.values()) == 1 else 'values'}"


def _faulty_shards(name: str, array: LazyArray, shard_count: int) -> str:
    height = array.flat_shape[0] // shard_count
    faulty = []
    for shard in range(shard_count):
        summary = summarise(array, slice(shard * height, (shard + 1) * height))
        if _health(name, array, summary).is_faulty:
            faulty.append(shard)
    return f"shard {faulty[0]}" if len(faulty) == 1 else f"shards {listed(faulty, most=16)}"
