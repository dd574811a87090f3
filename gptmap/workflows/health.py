"""Reading every value of a checkpoint, to say how its run is doing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Mapping

import numpy as np

from gptmap.formats.stored import FLOATS, Stored
from gptmap.ipu.joining import Joiner
from gptmap.ipu.sharding import MOMENTS, OPTIM
from gptmap.model.dims import matrix_shape
from gptmap.model.rows import Role
from gptmap.model.table import Weight
from gptmap.report import listed
from gptmap.running.executor import Executor
from gptmap.running.steps import Step
from gptmap.tensors.matrix import Leaf, Matrix
from gptmap.tensors.padding import mean_row
from gptmap.tensors.statistics import Summary, summarise

LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class VariableHealth:
    """The values of one variable. None stands for what does not apply to it.

    Attributes:
        name: As the checkpoint or the model's file has it.
        nans: How many values are NaN.
        infinities: How many are infinite.
        largest: The largest finite magnitude.
        headroom: How many times that fits into float16's largest value. None if it is zero.
        negative: How many values of a second moment are below zero, which Adam never makes.
        dead: How many values of a second moment are zero after training, because they never had a gradient.
        padding_drift: How far the padding is, at most, from what a conversion would write there.
    """

    name: str
    nans: int
    infinities: int
    largest: float
    headroom: float | None
    negative: int | None = None
    dead: int | None = None
    padding_drift: float | None = None


@dataclass(frozen=True)
class Health:
    variables: tuple[VariableHealth, ...]
    faults: tuple[str, ...]


def health_of(arrays: Mapping[str, Stored], joiner: Joiner | None, jobs: int | None) -> Health:
    """`joiner` knows the shards and the padding of a PopXL state. A Hugging Face model has neither."""
    floats = {name: array for name, array in arrays.items() if array.dtype in FLOATS}
    summaries: dict[str, Summary] = {}

    def read(step: Step) -> None:
        summaries[step.source] = summarise(floats[step.source])

    Executor(jobs).run([Step.plain(name, Leaf(array), array) for name, array in floats.items()], read)
    found = {
        name: _plain_health(array.name, summaries[name], _is_second_moment(name)) for name, array in floats.items()
    }
    shards: dict[str, int] = {}
    if joiner:
        is_trained = any(joiner.state.step_counts())
        for weight in joiner.sharding.table:
            _add_padding_drift(found, weight, joiner)
            if is_trained:
                _add_dead_moments(found, summaries, weight, joiner)
            specs = [*joiner.sharding.weight_specs(weight), *joiner.sharding.optimizer_specs(weight)[: len(MOMENTS)]]
            if len(joiner.sharding.host_shape(weight)) > len(weight.dims):
                shards.update({spec.name: spec.shape[0] for spec in specs})
    faults = [_fault(floats[name], health, shards.get(name, 1)) for name, health in found.items() if _is_faulty(health)]
    return Health(tuple(found.values()), tuple(faults))


def _is_second_moment(name: str) -> bool:
    return name.startswith(OPTIM) and name.endswith(MOMENTS[1])


def _plain_health(name: str, summary: Summary, is_second_moment: bool) -> VariableHealth:
    largest = summary.largest_magnitude
    headroom = LARGEST_HALF / largest if largest else None
    negative = summary.negatives if is_second_moment else None
    return VariableHealth(name, summary.nans, summary.infinities, largest, headroom, negative)


def _is_faulty(health: VariableHealth) -> bool:
    return bool(health.nans or health.infinities or health.negative)


def _fault(array: Stored, health: VariableHealth, shards: int) -> str:
    counts = {"NaN": health.nans, "infinite": health.infinities, "negative": health.negative}
    what = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    height, faulty = array.flat_shape[0] // shards, []
    for shard in range(shards):
        summary = summarise(array, slice(shard * height, (shard + 1) * height))
        if _is_faulty(_plain_health(array.name, summary, health.negative is not None)):
            faulty.append(shard)
    return f"{array.name} has {what} values, in shard {listed(faulty, most=16)}."


def _by_token(matrix: Matrix, weight: Weight) -> Matrix:
    """With the padded dimension down the rows."""
    return matrix.T if weight.dims[-1].align else matrix


def _real_rows(weight: Weight, joiner: Joiner) -> int | None:
    """None if the weight has no padding, or no config says where that starts."""
    if joiner.sizes is None or not any(dim.align for dim in weight.dims):
        return None
    return matrix_shape(weight.dims, joiner.sizes)[1 if weight.dims[-1].align else 0]


def _add_padding_drift(found: dict[str, VariableHealth], weight: Weight, joiner: Joiner) -> None:
    real_rows, sharding = _real_rows(weight, joiner), joiner.sharding
    names = [spec.name for spec in sharding.weight_specs(weight)]
    if real_rows is None or sharding.quantization_of(weight) or any(_is_faulty(found[name]) for name in names):
        return
    matrix = _by_token(joiner.padded_weight(weight), weight)
    if real_rows == matrix.shape[0]:
        return
    padding = matrix[real_rows:, :]
    drifts = _distances(padding, np.float32(weight.param.fill))
    if drifts.any() and weight.role in (Role.WORD_EMBEDDING, Role.HEAD):
        drifts = np.minimum(drifts, _distances(padding, mean_row(matrix[:real_rows, :], sharding.dtype)))
    for name in names:
        found[name] = replace(found[name], padding_drift=float(drifts.max()))


def _distances(rows: Matrix, expected: np.ndarray | np.float32) -> np.ndarray:
    return np.concatenate([np.abs(band - expected).max(axis=1) for band in rows.bands("float32")])


def _add_dead_moments(
    found: dict[str, VariableHealth], summaries: Mapping[str, Summary], weight: Weight, joiner: Joiner
) -> None:
    specs = joiner.sharding.optimizer_specs(weight)
    if not specs or weight.role is Role.UNUSED or _is_faulty(found[specs[1].name]):
        return
    second, real_rows = specs[1], _real_rows(weight, joiner)
    zeros = summaries[second.name].zeros
    if real_rows is not None:
        padding = _by_token(joiner.padded_moment(weight, second), weight)[real_rows:, :]
        zeros -= sum(int(np.count_nonzero(band == 0)) for band in padding.bands("float32"))
    found[second.name] = replace(found[second.name], dead=zeros)
