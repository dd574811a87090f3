"""Reading every value of a checkpoint, to say how its run is doing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Mapping

import numpy as np

from gptmap.formats.stored import FLOATS, Stored
from gptmap.ipu.joining import Joiner
from gptmap.ipu.sharding import MOMENTS, OPTIM, STEP, Sharding
from gptmap.ipu.soundness import mixture_fault
from gptmap.model.rows import Role
from gptmap.report import listed
from gptmap.running.executor import Executor
from gptmap.running.steps import Step
from gptmap.tensors.matrix import Leaf
from gptmap.tensors.statistics import Summary, summarise
from gptmap.workflows.padding_health import Padding

LARGEST_HALF = float(np.finfo(np.float16).max)
SECOND_MOMENT = "second moment"
OPTIMIZER_KINDS = {MOMENTS[0]: "first moment", MOMENTS[1]: SECOND_MOMENT, STEP: "step"}


@dataclass(frozen=True)
class VariableHealth:
    """The values of one variable. None stands for what does not apply to it.

    Attributes:
        name: As the checkpoint or the model's file has it.
        kind: "weight", "first moment", "second moment" or "step".
        nans: How many values are NaN.
        infinities: How many are infinite.
        largest: The largest finite magnitude.
        headroom: How many times that fits into float16's largest value. None if it is zero.
        negative: How many values of a second moment or a step count are below zero, which Adam never makes.
        dead: How many values of a second moment are zero after training, because they never had a gradient.
        padding_drift: How far the padding is, at most, from what a conversion would write there.
    """

    name: str
    kind: str
    nans: int
    infinities: int
    largest: float
    headroom: float | None
    negative: int | None = None
    dead: int | None = None
    padding_drift: float | None = None

    @property
    def is_faulty(self) -> bool:
        """Whether a value is not finite, or is negative where it cannot be."""
        return bool(self.nans or self.infinities or self.negative)


@dataclass(frozen=True)
class Health:
    variables: tuple[VariableHealth, ...]
    faults: tuple[str, ...]


def health_of_tensors(tensors: Mapping[str, Stored], jobs: int | None) -> Health:
    """Of a Hugging Face model, which has neither shards nor padding."""
    found = [_health(name, tensors[name], summary) for name, summary in _summaries(tensors, jobs).items()]
    return Health(tuple(found), tuple(f"{_fault(health)}." for health in found if health.is_faulty))


def health_of_state(joiner: Joiner, jobs: int | None) -> Health:
    sharding, variables = joiner.sharding, joiner.state.variables
    summaries = _summaries({name: variables[name] for name in sharding.variables()}, jobs)
    found = {name: _health(name, variables[name], summary) for name, summary in summaries.items()}
    _add_padding_drift(found, joiner)
    if any(joiner.state.steps().values()):
        _add_dead_moments(found, summaries, joiner)
    shard_counts = _shard_counts(sharding)
    faults = [
        f"{_fault(health)}, in {_faulty_shards(name, variables[name], shard_counts.get(name, 1))}."
        for name, health in found.items()
        if health.is_faulty
    ]
    mixture = mixture_fault(joiner.state)
    return Health(tuple(found.values()), (*faults, mixture) if mixture else tuple(faults))


def _summaries(arrays: Mapping[str, Stored], jobs: int | None) -> dict[str, Summary]:
    """Of the arrays of floats, in their order."""
    steps = [Step.plain(name, Leaf(array), array) for name, array in arrays.items() if array.dtype in FLOATS]
    summaries: dict[str, Summary] = {}

    def read(step: Step) -> None:
        summaries[step.source] = summarise(arrays[step.source])

    Executor(jobs).run(steps, read)
    return {name: summaries[name] for name in arrays if name in summaries}


def _health(name: str, array: Stored, summary: Summary) -> VariableHealth:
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


def _add_padding_drift(found: dict[str, VariableHealth], joiner: Joiner) -> None:
    for weight in joiner.sharding.table:
        names = [spec.name for spec in joiner.sharding.weight_specs(weight) if spec.name in found]
        if not any(found[name].is_faulty for name in names):
            drift = Padding(weight, joiner).drift()
            found.update({name: replace(found[name], padding_drift=drift) for name in names})


def _add_dead_moments(found: dict[str, VariableHealth], summaries: Mapping[str, Summary], joiner: Joiner) -> None:
    """Padding, and a variable that the graph never uses, are not meant to get a gradient."""
    for weight in joiner.sharding.table:
        _, second, _ = joiner.sharding.optimizer_specs(weight)
        if weight.role is not Role.UNUSED and not found[second.name].is_faulty:
            dead = summaries[second.name].zeros - Padding(weight, joiner).zeros_in(second)
            found[second.name] = replace(found[second.name], dead=dead)


def _shard_counts(sharding: Sharding) -> dict[str, int]:
    """Of each variable that has a leading axis of shards."""
    counts = {name: sharding.geometry(constant).shards for name, constant in sharding.constants.items()}
    for weight in sharding.table:
        if len(sharding.host_shape(weight)) > len(weight.dims):
            specs = [*sharding.weight_specs(weight), *sharding.optimizer_specs(weight)]
            counts.update({spec.name: spec.shape[0] for spec in specs if spec.shape})
    return counts


def _fault(health: VariableHealth) -> str:
    counts = {"NaN": health.nans, "infinite": health.infinities, "negative": health.negative or 0}
    kinds = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"{health.name} has {kinds} {'value' if sum(counts.values()) == 1 else 'values'}"


def _faulty_shards(name: str, array: Stored, shard_count: int) -> str:
    height, faulty = array.flat_shape[0] // shard_count, []
    for shard in range(shard_count):
        summary = summarise(array, slice(shard * height, (shard + 1) * height))
        if _health(name, array, summary).is_faulty:
            faulty.append(shard)
    return f"shard {faulty[0]}" if len(faulty) == 1 else f"shards {listed(faulty, most=16)}"
