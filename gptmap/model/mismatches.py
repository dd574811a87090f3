"""Finding and reporting the settings of a config that Graphcore's graph does not support."""

from __future__ import annotations

from enum import Enum, auto
from typing import Iterable, Mapping, NamedTuple

from gptmap.errors import GptmapError, option, warn

TANH_GELU = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
EXACT_GELU = ("gelu", "gelu_python")
LAYER_NORM_EPSILON = 1e-5
ROTARY_BASE = 10000


class Severity(Enum):
    ADVICE = auto()  # the graph computes the model once it is given a setting
    SLIGHT = auto()  # the outputs differ slightly
    ADAPT = auto()  # the tensors fit, but only a changed graph computes the model
    REFUSE = auto()  # the graph has no place for the tensors, or no model has this setting


class ConfigMismatch(NamedTuple):
    """One setting in which a model differs from what Graphcore's graph computes."""

    key: str
    graph_value: object
    severity: Severity
    text: str


def unless_equal(key: str, value: object, graph_value: object, change: str = "") -> list[ConfigMismatch]:
    """Report a setting whose value differs from the graph's fixed one, as a list with zero or one entry.

    `change` tells the user how to edit the graph.
    """
    if value == graph_value:
        return []
    text = f"{key} is {value!r}; the graph has {graph_value!r}" + (f". {change}" if change else "")
    return [ConfigMismatch(key, graph_value, Severity.ADAPT, text)]


def refused_if(condition: object, key: str, text: str) -> list[ConfigMismatch]:
    return [ConfigMismatch(key, None, Severity.REFUSE, text)] if condition else []


def gelu_mismatches(key: str, activation: str) -> list[ConfigMismatch]:
    if activation in EXACT_GELU:
        text = (
            f"The model uses the exact GELU ({key}) and the stock graph the tanh form, so outputs differ slightly. "
            "popxl.ops.geluerf is the exact one."
        )
        return [ConfigMismatch(key, TANH_GELU[0], Severity.SLIGHT, text)]
    if activation in TANH_GELU:
        return []
    return unless_equal(key, activation, TANH_GELU[0], "Replace popxl.ops.gelu in its feed-forward layer")


def inner_size_mismatches(key: str, inner: int, hidden_key: str, hidden: int, how: str) -> list[ConfigMismatch]:
    if inner == 4 * hidden:
        return []
    return [
        ConfigMismatch(
            key, 4 * hidden, Severity.ADVICE, f"{key} is {inner}, not 4 x {hidden_key} = {4 * hidden}. {how}"
        )
    ]


def check_possible(mismatches: Iterable[ConfigMismatch]) -> None:
    """Refuse a model with a setting that gptmap never supports, even if the user has changed the graph."""
    lines = [f"  {entry.text}" for entry in mismatches if entry.severity is Severity.REFUSE]
    if lines:
        raise GptmapError("\n".join(["The application's graph cannot hold this model:", *lines]))


def check_arithmetic(mismatches: list[ConfigMismatch], allow_mismatch: bool) -> None:
    """Refuse a model that Graphcore's graph would compute wrongly, unless the user has allowed that."""
    check_possible(mismatches)
    lines = [f"  {entry.text}" for entry in mismatches if entry.severity is Severity.ADAPT]
    mismatch = "\n".join(["The stock graph would compute another model:", *lines])
    if lines and not allow_mismatch:
        raise GptmapError(
            f"{mismatch}\nIf your graph is adapted to this, pass {option('allow_config_mismatch', True)}."
        )
    for entry in mismatches:
        if entry.severity is not Severity.ADAPT:
            warn(entry.text)
    if lines:
        warn(mismatch)


def check_cache(uses_cache: object, dtype: str) -> None:
    """Refuse the key-value cache in float16, because the graph then gets the rotary angles wrong."""
    if uses_cache and dtype == "float16":
        raise GptmapError(
            "With the key-value cache, the graph computes its rotary angles in float16 and gets them wrong.\n"
            "Set execution.use_cache to false, or model.precision to float32."
        )


def normalise_rotary(given: dict[str, object], older_keys: Mapping[str, str], where: str) -> None:
    """Convert transformers 5's `rope_parameters` to the older keys `rope_scaling`, `rope_theta` and the like, in place.

    As in transformers, a config that has both `rope_scaling` and `rope_parameters` uses only the first.
    """
    older = given.pop("rope_scaling", {})
    newer = given.pop("rope_parameters", {})
    if not isinstance(older, Mapping) or not isinstance(newer, Mapping):
        raise GptmapError(f"rope_scaling and rope_parameters in {where} must be objects or null.")
    scaling = dict(older or newer)
    if any(isinstance(value, Mapping) for value in scaling.values()):
        raise GptmapError(f"rope_parameters or rope_scaling in {where} is nested by layer; a graph has one rotation.")
    for key, older_key in older_keys.items():
        value = scaling.pop(key, None)
        if value is not None:
            given[older_key] = value
    kind = scaling_kind(scaling)
    if kind != "default":
        # Older releases of transformers know only `type`, and refuse a second spelling. Those that know llama3 do not.
        settings = {key: value for key, value in scaling.items() if key not in ("type", "rope_type")}
        given["rope_scaling"] = {"rope_type" if kind == "llama3" else "type": kind, **settings}


def scaling_kind(scaling: Mapping[str, object]) -> object:
    return scaling.get("rope_type", scaling.get("type", "default"))


def canonical_activation(name: object) -> object:
    """Return one standard name for an activation function that transformers knows by several names."""
    for names in (TANH_GELU, EXACT_GELU, ("silu", "swish")):
        if name in names:
            return names[0]
    return name


def scaling_mismatches(scaling: Mapping[str, object] | None) -> list[ConfigMismatch]:
    if scaling is None:
        return []
    line = f"rope_scaling is {dict(scaling)!r}; the graph's rotary tables are not scaled, and must be scaled likewise"
    return [ConfigMismatch("rope_scaling", None, Severity.ADAPT, line)]
