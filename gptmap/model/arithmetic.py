"""Whether a config asks for the arithmetic that an application's graph does."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Iterable

from gptmap.errors import GptmapError, warn
from gptmap.spelling import option

TANH_GELU = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
EXACT_GELU = ("gelu", "gelu_python")
LAYER_NORM_EPSILON = 1e-5
ROTARY_BASE = 10000


class Severity(Enum):
    ADVICE = auto()  # the graph computes the model once it is given a setting
    SLIGHT = auto()  # the outputs differ slightly
    ADAPT = auto()  # the tensors fit, but only a changed graph computes the model
    REFUSE = auto()  # the graph has no place for the tensors, or no model has this setting


@dataclass(frozen=True)
class Departure:
    key: str
    graph_value: object
    severity: Severity
    text: str


def unless_equal(key: str, value: object, graph_value: object, change: str = "") -> list[Departure]:
    """`change` says what to change in the graph, where the value alone does not."""
    if value == graph_value:
        return []
    text = f"{key} is {value!r}; the graph has {graph_value!r}" + (f". {change}" if change else "")
    return [Departure(key, graph_value, Severity.ADAPT, text)]


def refused_if(condition: object, key: str, text: str) -> list[Departure]:
    return [Departure(key, None, Severity.REFUSE, text)] if condition else []


def gelu_departures(key: str, activation: str) -> list[Departure]:
    if activation in EXACT_GELU:
        text = (
            f"The model uses the exact GELU ({key}) and the stock graph the tanh form, so outputs differ slightly. "
            "popxl.ops.geluerf is the exact one."
        )
        return [Departure(key, TANH_GELU[0], Severity.SLIGHT, text)]
    if activation in TANH_GELU:
        return []
    return unless_equal(key, activation, TANH_GELU[0], "Replace popxl.ops.gelu in its feed-forward layer")


def inner_size_departures(key: str, inner: int, hidden_key: str, hidden: int, how: str) -> list[Departure]:
    if inner == 4 * hidden:
        return []
    return [
        Departure(key, 4 * hidden, Severity.ADVICE, f"{key} is {inner}, not 4 x {hidden_key} = {4 * hidden}. {how}")
    ]


def check_possible(departures: Iterable[Departure]) -> None:
    lines = [f"  {entry.text}" for entry in departures if entry.severity is Severity.REFUSE]
    if lines:
        raise GptmapError("\n".join(["The application's graph cannot hold this model:", *lines]))


def check_arithmetic(departures: list[Departure], allow_mismatch: bool) -> None:
    check_possible(departures)
    lines = [f"  {entry.text}" for entry in departures if entry.severity is Severity.ADAPT]
    mismatch = "\n".join(["The stock graph would compute another model:", *lines])
    if lines and not allow_mismatch:
        raise GptmapError(
            f"{mismatch}\nIf your graph is adapted to this, pass {option('allow_config_mismatch', True)}."
        )
    for entry in departures:
        if entry.severity is not Severity.ADAPT:
            warn(entry.text)
    if lines:
        warn(mismatch)
