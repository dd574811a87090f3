"""Checking that a checkpoint's Adam state is valid, and that it equals the original torch optimizer's."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Callable, Iterator, Mapping, NamedTuple

import numpy as np
import torch

from gptmap.errors import GptmapError
from gptmap.formats.stored import ALL, ArraySpec, LazyArray
from gptmap.graphs.placements import Placement, PooledThirds
from gptmap.graphs.variables import ShardedVariable
from gptmap.tensors.kernels import all_finite
from gptmap.verification.elements import ElementCheck, blocks_of, near
from gptmap.verification.reference import as_tensor
from gptmap.verification.weights import HeldWeights


@dataclass(frozen=True)
class OptimizerState:
    """The optimizer variables that a checkpoint has, and a list of those that it should have."""

    variables: Mapping[str, LazyArray]
    specs: Mapping[str, ArraySpec]

    def form_fault(self, name: str) -> str | None:
        if name not in self.variables:
            return f"The optimizer state lacks {name}."
        actual = self.variables[name]
        spec = self.specs[name]
        if (actual.shape, actual.dtype) != (spec.shape, spec.dtype):
            return f"{name} is {actual}, and the session's is {spec}."
        return None

    def unknown_variable_faults(self) -> list[str]:
        return [f"The graph has no variable {name}." for name in self.variables if name not in self.specs]


class SourceOptimizer(NamedTuple):
    """A torch optimizer's moments and step counts, under the names of the source's tensors."""

    first: Mapping[str, LazyArray]
    second: Mapping[str, LazyArray]
    steps: Mapping[str, float]


@dataclass(frozen=True)
class TrainedVariable:
    """A weight whose Adam moments and step count are to be checked."""

    name: str  # in the state
    weight: LazyArray
    place: Placement | None  # None if the source lacks it
    feature_blocks: int

    def faults(self, state: OptimizerState, source: SourceOptimizer) -> Iterator[str]:
        checks: dict[str, Callable[[LazyArray], str | None]] = {
            "first_order": partial(self._moment_fault, source=source.first, may_be_negative=True),
            "second_order": partial(self._moment_fault, source=source.second, may_be_negative=False),
            "step": partial(self._step_fault, steps=source.steps),
        }
        for kind, check in checks.items():
            name = f"optim.{self.name}.{kind}"
            try:
                fault = state.form_fault(name) or check(state.variables[name])
            except GptmapError as error:  # a wrong CRC, for one
                fault = str(error)
            if fault:
                yield fault

    def _moment_fault(self, actual: LazyArray, source: Mapping[str, LazyArray], may_be_negative: bool) -> str | None:
        copies = actual.flat_shape[0] // self.weight.flat_shape[0]  # data parallelism repeats some sharded vectors
        for block in blocks_of(actual):
            if not all_finite(block):
                return f"{actual.name} holds NaN or infinity."
            if not may_be_negative and as_tensor(block).float().min() < 0:
                return f"{actual.name} holds a negative value, which no mean of squares is."
        if copies > 1 and not _are_equal(actual.read().reshape(copies, -1)):
            return f"The {copies} data-parallel copies in {actual.name} differ."
        if self.place is None or not all(name in source for name in self.place.sources):
            return None
        return self._difference(actual, self.place, source, copies)

    def _difference(
        self, actual: LazyArray, place: Placement, source: Mapping[str, LazyArray], copies: int
    ) -> str | None:
        moments = HeldWeights(source)
        if isinstance(place, PooledThirds):
            mean = as_tensor(actual.block(ALL, ALL)).double().mean(dim=0).to(getattr(torch, actual.dtype))
            expected = as_tensor(place.pool(moments.array(place.sources[0]), len(mean))).float()
            if near(mean[None], expected[None], is_merged=False, is_computed=torch.tensor(True)).all():
                return None
            return f"The mean entry of {actual.name} differs from the optimizer file's moment of {place.sources[0]}."
        variable = ShardedVariable(actual, is_vector=len(source[place.sources[0]].shape) == 1)
        fault = ElementCheck(place, variable, moments, self.feature_blocks, actual.dtype, copies=copies).first_fault()
        return fault and f"In the optimizer's state, {fault}"

    def _step_fault(self, actual: LazyArray, steps: Mapping[str, float]) -> str | None:
        step = float(actual.read().item())
        if not 0 <= step < np.inf:
            return f"{actual.name} is {step:g}, which is no count of steps."
        own = [steps[name] for name in self.place.sources if name in steps] if self.place else []
        if any(step != count for count in own):
            return f"{actual.name} is {step:g}, and the optimizer file's step is {own[0]:g}."
        # A weight that the file lacks is new, or has been stepped along with the rest.
        if steps and step not in (0, *steps.values()):
            return f"{actual.name} is {step:g}, which is no step count of the optimizer file."
        return None


def _are_equal(rows: np.ndarray) -> bool:
    return bool((rows == rows[0]).all())
