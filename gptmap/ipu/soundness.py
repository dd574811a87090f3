"""Detecting a checkpoint that has the right shapes but is not the model that was trained.

Each function returns a message that names the fault and what to do about it, or None.
"""

from __future__ import annotations

import math
from typing import Iterable, Iterator

import numpy as np

from gptmap.errors import listed
from gptmap.ipu.join import Joiner
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.state import State
from gptmap.model.config import ModelConfig
from gptmap.model.dims import DimSplit, counted
from gptmap.model.table import Role
from gptmap.tensors.computed import mean_row
from gptmap.tensors.kernels import tolerating_non_finite
from gptmap.tensors.matrix import Matrix

# Rows count as padding while they are this close together, as a share of the spread of the real rows.
PADDING_SPREAD = 0.1
# One trained row among a thousand that are equal hardly shows in their spread, so each is judged too.
PADDING_OUTLIER = 0.5


def stale_fault(state: State) -> str | None:
    """Report a memory-mapped folder whose biases are out of date after data-parallel training.

    Such a run copies some biases into memory when it starts, and never writes them back.
    """
    form = state.form
    if not state.is_mapped_folder or form.dp == 1:
        return None
    copied = {weight.variable.rpartition(".")[2] for weight in form.table if form.is_unevenly_shared(weight)}
    untrained = {0, state.manifest.step if state.manifest else 0}
    if not copied or untrained.issuperset(state.steps().values()):
        return None
    return (
        f"{state.where} has been trained. With data parallelism popxl copies {' and '.join(sorted(copied))} "
        "instead of mapping them, so those files are stale. Read the checkpoint that the run saved instead."
    )


def mixture_fault(state: State) -> str | None:
    """Report a checkpoint whose files come from two different saves.

    Adam keeps a step count for each weight, and in such a checkpoint those counts disagree.
    """
    steps = {name: count for name, count in state.steps().items() if 0 <= count < math.inf}

    if state.manifest and set(steps.values()) == state.manifest.uneven_steps:
        return None  # as the optimizer had them that was converted

    def counts(*roles: Role) -> set[float]:
        return {steps[w.variable] for w in state.form.table if w.role in roles and w.variable in steps}

    # These may have joined the run later: a new score head, and the biases of a model that had none.
    latecomers = [counts(Role.SCORE), counts(Role.SCORE_BIAS), counts(Role.BIAS)]
    others = counts(*set(Role).difference((Role.SCORE, Role.SCORE_BIAS, Role.BIAS, Role.UNUSED)))
    are_in_step = all(len(group) <= 1 for group in (others, *latecomers))
    if are_in_step and (not others or max(others.union(*latecomers)) in others):
        return None
    distinct_counts = listed(f"{count:.0f}" for count in sorted(set(steps.values())))
    return (
        f"The step counts in {state.where} differ: {distinct_counts}. A session saves in place, so an interrupted "
        "save has probably left the variables of two saves. Use an earlier checkpoint."
    )


def dropped_rows_fault(state: State, config: ModelConfig, sharding: Sharding) -> str | None:
    """Report embedding rows that look trained but lie beyond the config's sizes, so an export would drop them."""
    joiner = Joiner(state, config.sizes, sharding)
    for weight in sharding.table:
        dim = next((dim for dim in weight.dims if dim.align and dim.size), None)
        if dim is None or len(weight.dims) == 1:
            continue
        rows = joiner.padded_weight(weight) if dim is weight.dims[0] else joiner.padded_weight(weight).T
        real = dim.length(config.sizes)
        padded = DimSplit.of(dim, config.sizes, sharding.mesh).padded
        if rows.shape[0] > padded and _are_trained(rows[padded:, :], rows[:real, :]):
            size = str(dim.size)
            return (
                f"{weight.variable} in {state.where} has trained rows beyond the config's "
                f"{counted(config.sizes, size)}, which would be dropped as padding. Give a config whose "
                f"{config.SIZE_KEYS[size]} is the run's, which is at most {rows.shape[0]}."
            )
    return None


def _are_trained(further: Matrix, real: Matrix) -> bool:
    with tolerating_non_finite(), np.errstate(all="ignore"):
        first = further[:1, :].read("float32")
        if all((band == first).all() for band in further.bands("float32")):
            return False
        mean = mean_row(real, "float32")
        spread = _root_mean_square(_distances(real.bands("float32"), mean))

        def bands() -> Iterator[np.ndarray]:
            """Yield the padding rows, with rows of zeros replaced by the mean, since either may be padding."""
            for band in further.bands("float32"):
                yield np.where(band.any(axis=1, keepdims=True), band, mean)

        centre = np.sum([band.sum(axis=0, dtype=np.float64) for band in bands()], axis=0) / further.shape[0]
        distances = _distances(bands(), centre)
    return _root_mean_square(distances) > PADDING_SPREAD * spread or distances.max() > PADDING_OUTLIER * spread


def _distances(bands: Iterable[np.ndarray], centre: np.ndarray) -> np.ndarray:
    return np.concatenate([np.linalg.norm(band - centre, axis=1) for band in bands])


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean())
