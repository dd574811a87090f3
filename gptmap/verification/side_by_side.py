"""Running a checkpoint and its source side by side, one layer at a time.

A small fault can change the logits less than rounding to float16 does, so comparing logits is not enough. Instead, each
layer of the graph and of transformers gets the same input and the same rounded weights, and must give the same output.
"""

from __future__ import annotations

from functools import partial
from typing import Mapping

import numpy as np
from torch import Tensor

from gptmap.formats.stored import LazyArray, MemoryArray
from gptmap.graphs.operations import Peaks
from gptmap.graphs.placements import Placement
from gptmap.graphs.stages import Stage, StageReading
from gptmap.graphs.variables import GraphVariables, ShardedVariable
from gptmap.results.peaks import Float16Peak
from gptmap.verification.elements import ElementCheck, Slack, constant_fault, finite_fault
from gptmap.verification.findings import Findings
from gptmap.verification.weights import HeldWeights

TOLERANCE = 2e-3  # docs/verification.md has the measured errors on both sides of it
SMALLEST_UPDATE = 1e-2  # of the input's norm: below that, float32 loses the update in the sum


class SideBySide:
    """Runs each layer through both the checkpoint's graph and transformers, and records where they disagree.

    It keeps three hidden states. `exact` comes from transformers with the source's weights, `rounded` from transformers
    with rounded weights, and `own` from the graph. Until a fault is found, `rounded` starts each layer from `own`,
    which saves a pass. After a fault it starts from its own output, so that later layers are judged on sound input.
    """

    def __init__(
        self,
        ids: np.ndarray,
        variables: GraphVariables,
        peaks: Peaks,
        source: Mapping[str, LazyArray],
        dtype: str,
        findings: Findings,
    ) -> None:
        self.exact = self.rounded = self.own = ids
        self._variables = variables
        self._peaks = peaks
        self._source = source
        self._dtype = dtype
        self._findings = findings
        self._has_diverged = False
        self._faulty: set[str] = set()  # several stages may use a variable, and its fault is told once

    def advance(self, stage: Stage) -> None:
        weights = HeldWeights(self._source)
        exact = stage.in_transformers(weights.array, self.exact)
        reading = stage.read(weights.array)
        rewritten = weights.rewrite(reading.rewritten)
        faults = list(reading.faults)
        if (
            rewritten
            and not _error(stage, self.exact, stage.in_transformers(weights.array, self.exact), exact) <= TOLERANCE
        ):
            faults.append(f"{stage.title} of the source computes something else once it is rewritten for this graph.")
        misplaced = self._misplaced(stage, reading, rewritten, weights)
        faults += [fault for place, fault in misplaced.items() if place.variable not in self._faulty]
        self._faulty.update(place.variable for place in misplaced)
        faults += self._sourceless_faults(stage)

        x = self.rounded if self._has_diverged else self.own
        rounded = stage.in_transformers(weights.array, x)
        del weights

        own = stage.run(x)
        error = _error(stage, x, own, rounded)
        if self._has_diverged:
            self._peaks.take()
            own = stage.run(self.own)
        if not (faults or misplaced or error <= TOLERANCE):
            fault = f"{stage.title} has an error of {error:.1e}, and the limit is {TOLERANCE:.0e}."
            faults.append(f"{fault} {reading.excess}".rstrip())
        self.exact = exact
        self.rounded = rounded
        self.own = own
        self._record(stage, error, faults, reading.notes)

    def _misplaced(
        self, stage: Stage, reading: StageReading, rewritten: Mapping[str, Tensor], weights: HeldWeights
    ) -> dict[Placement, str]:
        """Compare one layer's variables with the source, and return a message for each variable that differs.

        As a side effect, the source's weights in memory are rounded to the checkpoint's dtype.
        """
        merged = {source for place in stage.places for source in place.sources if weights.is_merged(source)}
        if merged:
            merged.update(rewritten)
        faults = {}
        for place in stage.places:
            slack = Slack(merged, rewritten, is_computed=place.variable in reading.computed)
            variable = self._variable(place, reading, is_vector=weights(place.sources[0]).ndim == 1)
            comparison = ElementCheck(place, variable, weights, self._variables.feature_blocks, self._dtype, slack)
            fault = comparison.first_fault()
            if fault:
                faults[place] = fault
        for source in {source for place in faults for source in place.sources}:
            weights.check_finite(source)
            weights.round(source, self._dtype)  # the comparison stopped short of that
        return faults

    def _sourceless_faults(self, stage: Stage) -> list[str]:
        stored = self._variables.stored
        faults = [constant_fault(stored[name], values) for name, values in stage.constants.items()]
        faults += [finite_fault(stored[name]) for name in stage.new]
        return [fault for fault in faults if fault]

    def _variable(self, place: Placement, reading: StageReading, is_vector: bool) -> ShardedVariable:
        if place.variable in reading.derived:
            name = self._variables.stored[place.variable].name
            return ShardedVariable(MemoryArray(name, reading.derived[place.variable]), is_vector=True)
        return self._variables.vector(place.variable) if is_vector else self._variables.matrix(place.variable)

    def _record(self, stage: Stage, error: float, faults: list[str], notes: list[str]) -> None:
        findings = self._findings
        if stage.layer is not None:
            findings.layer_errors.append(error)
            if faults and findings.first_divergent_layer is None:
                findings.first_divergent_layer = stage.layer
                faults[0] = f"{stage.title} is the first that diverges: {faults[0]}"
        self._has_diverged = self._has_diverged or bool(faults)
        findings.failures += faults
        findings.notes += notes
        peaks = self._peaks.take()
        if self._dtype == "float16":
            findings.peaks += [Float16Peak(place, stage.layer, value) for place, value in peaks.items()]


def _error(stage: Stage, x: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> float:
    """Compare the graph's output with transformers', and return the largest relative error of any token.

    For a layer, the error is relative to the layer's update to the residual stream.
    """
    length = partial(np.linalg.norm, axis=1)
    size = length(expected) if stage.layer is None else np.maximum(length(expected - x), SMALLEST_UPDATE * length(x))
    difference = actual[:, : expected.shape[1]] - expected  # only the graph's logits have padding
    return float((length(difference) / np.maximum(size, np.finfo(np.float32).tiny)).max())
