"""The settings of a PopXL application: where each lies in its config, and what it says about the model."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Callable, Mapping

from gptmap.model.layout import Task

if TYPE_CHECKING:
    from gptmap.model.config import ModelConfig


class Rule(Enum):
    """How a setting must compare with the model's own value."""

    EQUAL = auto()
    AT_LEAST = auto()
    ADVISED = auto()  # a norm's epsilon, whose usual values give nearly the same outputs


@dataclass(frozen=True)
class Setting:
    path: str
    default: object = None  # what the application assumes if its YAML file leaves the setting out
    key: str = ""  # the attribute of the family's config that it stands for, if it describes the model
    rule: Rule = Rule.EQUAL
    kind: type = int
    null_is_a_value: bool = False


@dataclass(frozen=True)
class PresetFacts:
    """What a preset shows of the script that it is meant for."""

    file_name: str
    trains: bool
    vocab: object


@dataclass(frozen=True)
class Application:
    # Shared code knows these names, where they are there: the sizes, the degrees, and the options of `to_ipu`.
    settings: Mapping[str, Setting]
    two_dimensional: bool = False
    # Makes the settings that have a key into a whole config.json, in place.
    complete_config: Callable[[dict[str, object]], None] | None = None
    # The task that a preset is for, if it shows one.
    task_of: Callable[[PresetFacts, ModelConfig], Task | None] | None = None


def model_settings(keys: Mapping[str, str], layers: int, hidden: int, heads: int, vocab: int) -> dict[str, Setting]:
    """What every application has, with this one's defaults."""
    return {
        "layers": Setting("model.layers", layers, keys["layers"]),
        "hidden": Setting("model.hidden_size", hidden, keys["hidden"]),
        "heads": Setting("model.attention.heads", heads, keys["heads"]),
        "vocab": Setting("model.embedding.vocab_size", vocab, keys["vocab"], Rule.AT_LEAST),
        "dtype": Setting("model.precision", "float16", kind=str),
        "seed": Setting("model.seed", kind=object),
        "dp": Setting("execution.data_parallel"),
    }


ONE_DEGREE = {"tp": Setting("execution.tensor_parallel", 1)}
TWO_DEGREES = {"tp": Setting("execution.tensor_parallel_1", 1), "tp2": Setting("execution.tensor_parallel_2", 1)}
ATTENTION_DEGREE = {"attention_tp": Setting("execution.attention_tensor_parallel")}
