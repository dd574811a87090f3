"""From the keys of a config.json to a family's typed config."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Mapping

from gptmap import limits
from gptmap.errors import GptmapError, warn
from gptmap.model.architecture import Architecture
from gptmap.model.config import ModelConfig

# These describe a file and not the model; keeping them would make equal models convert to different bytes.
INCIDENTAL = (
    *("model_type", "dtype", "torch_dtype", "transformers_version", "transformers_weights"),
    *("num_labels", "label2id", "return_dict", "auto_map"),
)
SIZE_LIMITS = {"layers": limits.LAYERS, "heads": limits.HEADS}


def parse_as(architecture: Architecture, raw: Mapping[str, object], where: str, is_recorded: bool) -> ModelConfig:
    """Of a config that gptmap recorded, only the sizes are checked: an earlier release may have accepted more."""
    config_class = architecture.config
    given = {key: value for key, value in raw.items() if value is not None or key in config_class.NULL_IS_A_VALUE}
    config_class.respell(given, where)
    _resolve_aliases(given, config_class.ALIASES, where)
    _read_labels(given)
    if given.get("auto_map"):
        warn(f"{where} names code of its own in auto_map. That code is not run, and exports omit the field.")
    if not isinstance(given.get("architectures", []), (list, tuple)):
        raise GptmapError(f"architectures in {where} must be a list of class names.")

    kept = {key: value for key, value in given.items() if key not in INCIDENTAL and not key.startswith("_")}
    kept.update({key: limits.whole(value) for key, value in kept.items() if key.endswith("_token_id")})
    for key in config_class.PROBABILITIES:
        _check_probability(f"{key} in {where}", kept.get(key, 0))
    size_limits = {key: SIZE_LIMITS.get(name, limits.DIMENSION) for name, key in config_class.SIZE_KEYS.items()}
    declared: dict[str, Any] = {key: kept.pop(key) for key in config_class.declared_keys() if key in kept}
    for key, value in declared.items():
        kind = config_class.declared_keys()[key].partition(" ")[0]
        if value is not None and kind == "int":
            declared[key] = limits.check_size(f"{key} in {where}", value, size_limits.get(key, limits.DIMENSION))
        elif value is not None and not is_recorded:
            _check_kind(f"{key} in {where}", value, kind)
    return config_class(architecture, other={**config_class.OTHER_DEFAULTS, **kept}, **declared).settled(where)


def _resolve_aliases(given: dict[str, object], aliases: Mapping[str, str], where: str) -> None:
    for alias, key in aliases.items():
        if alias in given:
            value = given.pop(alias)
            if given.setdefault(key, value) != value:
                raise GptmapError(f"{where} says both {key} = {given[key]} and {alias} = {value}. Remove one.")


def _read_labels(given: dict[str, object]) -> None:
    labels, numbers = given.get("id2label"), given.get("label2id")
    if isinstance(labels, Mapping):
        given["id2label"] = {str(number): label for number, label in labels.items()}
    elif labels is None and isinstance(numbers, Mapping):
        given["id2label"] = {str(limits.whole(number)): label for label, number in numbers.items()}
    elif labels is None and "num_labels" in given:
        count = limits.check_size("num_labels", given["num_labels"] or 1, limits.CLASSES)
        given["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}


def _check_probability(what: str, value: object) -> None:
    if not isinstance(value, (int, float)) or not 0 <= value <= 1:
        raise GptmapError(f"{what} is {value!r}; it must be a number from 0 to 1.")


def _check_kind(what: str, value: object, kind: str) -> None:
    if kind == "float" and not (isinstance(value, Real) and not value < 0 and value < math.inf):
        raise GptmapError(f"{what} is {value!r}; it must be a number, and not negative.")
    if kind == "bool" and value not in (True, False):
        raise GptmapError(f"{what} is {value!r}; it must be true or false.")
    if kind == "str" and not isinstance(value, str):
        raise GptmapError(f"{what} is {value!r}; it must be text.")


def check_divides(config: ModelConfig, divisor_key: str, key: str, where: str) -> None:
    divisor, number = getattr(config, divisor_key), getattr(config, key)
    if number % divisor:
        raise GptmapError(f"In {where}, {divisor_key} = {divisor} does not divide {key} = {number}.")
