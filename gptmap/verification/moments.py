"""Checking a state's optimizer variables: by themselves, and against the file that they came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Iterator, Mapping, NamedTuple

import numpy as np
import torch

from gptmap.errors import GptmapError
from gptmap.formats.stored import ALL, Stored
from gptmap.graphs.places import Place, PooledThirds
from gptmap.graphs.variables import Variable, as_tensor
from gptmap.tensors.kernels import all_finite
from gptmap.verification.elements import Comparison, blocks_of
from gptmap.verification.tolerances import near
from gptmap.verification.weights import HeldWeights

KINDS = FIRST, SECOND, STEP = "first_order", "second_order", "step"


class SourceOptimizer(NamedTuple):
    """Adam's state, by the names of the source's tensors and oriented as they are."""

    first: Mapping[str, Stored]
    second: Mapping[str, Stored]
    steps: Mapping[str, float]


@dataclass(frozen=True)
class TrainedVariable:
    """A weight of a state that has optimizer variables."""

    name: str  # in the state
    weight: Stored
    place: Place | None  # None if the source lacks it
    feature_blocks: int

    def faults(self, state: Mapping[str, Stored], source: SourceOptimizer | None) -> Iterator[str]:
        checks: dict[str, Callable[[Stored], str | None]] = {
            FIRST: lambda found: self._moment_fault(found, source.first if source else {}, may_be_negative=True),
            SECOND: lambda found: self._moment_fault(found, source.second if source else {}, may_be_negative=False),
            STEP: lambda found: self._step_fault(found, source.steps if source else {}),
        }
        for kind, check in checks.items():
            name = f"optim.{self.name}.{kind}"
            try:
                fault = check(state[name]) if name in state else f"The optimizer state lacks {name}."
            except GptmapError as error:  # a wrong CRC, for one
                fault = str(error)
            if fault:
                yield fault

    def _moment_fault(self, found: Stored, source: Mapping[str, Stored], may_be_negative: bool) -> str | None:
        copies = self._copies(found)
        if not copies or found.dtype not in ("float16", "float32"):
            return f"{found.name} is {found}, which does not fit its weight's {self.weight}."
        for block in blocks_of(found):
            if not all_finite(block):
                return f"{found.name} holds NaN or infinity."
            if not may_be_negative and as_tensor(block).float().min() < 0:
                return f"{found.name} holds a negative value, which no mean of squares is."
        if copies > 1 and not _are_equal(found.read().reshape(copies, -1)):
            return f"The {copies} data-parallel copies in {found.name} differ."
        if self.place is None or not all(name in source for name in self.place.sources):
            return None
        return self._difference(found, self.place, source, copies)

    def _copies(self, moment: Stored) -> int:
        """Data parallelism repeats the entries of some sharded vectors. Zero if the shape is no such repetition."""
        if moment.shape == self.weight.shape:
            return 1
        if len(moment.shape) != 2 or len(self.weight.shape) != 2 or moment.shape[1] != self.weight.shape[1]:
            return 0
        copies, rest = divmod(moment.shape[0], self.weight.shape[0])
        return 0 if rest else copies

    def _difference(self, found: Stored, place: Place, source: Mapping[str, Stored], copies: int) -> str | None:
        moments = HeldWeights(source)
        if isinstance(place, PooledThirds):
            mean = as_tensor(found.block(ALL, ALL)).double().mean(dim=0).to(getattr(torch, found.dtype))
            expected = place.pool(moments(place.sources[0]), len(mean)).float()
            if near(mean[None], expected[None], is_merged=False, is_computed=torch.tensor(True)).all():
                return None
            return f"The mean entry of {found.name} differs from the optimizer file's moment of {place.sources[0]}."
        variable = Variable(found, is_vector=len(source[place.sources[0]].shape) == 1)
        fault = Comparison(place, variable, moments, self.feature_blocks, found.dtype, copies=copies).first_fault()
        return fault and f"In the optimizer's state, {fault}"

    def _step_fault(self, found: Stored, steps: Mapping[str, float]) -> str | None:
        if found.flat_shape != (1, 1):
            return f"{found.name} is {found}, and not one number."
        step = float(found.read().item())
        if not 0 <= step < np.inf:
            return f"{found.name} is {step:g}, which is no count of steps."
        for name in self.place.sources if self.place else ():
            if name in steps and step != np.float32(steps[name]):
                return f"{found.name} is {step:g}, and the optimizer file's step for {name} is {steps[name]:g}."
        return None


def _are_equal(rows: np.ndarray) -> bool:
    return bool((rows == rows[0]).all())
