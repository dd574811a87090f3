"""Finding the one preset of an application's YAML file that a checkpoint was saved under."""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.ipu.app_config import AppSettings
from gptmap.ipu.fitting import fit
from gptmap.ipu.state import State
from gptmap.model.arithmetic import check_possible
from gptmap.model.config import ModelConfig


class Fit(IntEnum):
    NONE = 0
    SHAPES = 1
    SHAPES_AND_DEGREES = 2


def fit_of(settings: AppSettings, config: ModelConfig, state: State) -> Fit:
    """`config` is the model that the settings describe, as the state would hold it."""
    try:
        check_possible(config.departures(state.found.layout))
        sharding = fit(replace(state.found, moments=None), state.variables, config, state.where)
    except GptmapError:
        return Fit.NONE
    has_spare_rows = any(sharding.sizes[name] != size for name, size in config.sizes.items())
    if has_spare_rows:
        return Fit.NONE
    mesh = settings.mesh if sharding.layout.two_dimensional else replace(settings.mesh, tp2=1)
    return Fit.SHAPES_AND_DEGREES if sharding.mesh == mesh else Fit.SHAPES


def best_fitting(fits: Mapping[str, Fit]) -> list[str]:
    best = max(fits.values(), default=Fit.NONE)
    return [name for name, own in fits.items() if own is best and own is not Fit.NONE]
