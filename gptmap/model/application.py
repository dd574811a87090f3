"""The description of one of Graphcore's applications: its variables, its graph, and the settings in its YAML file."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Callable, Mapping, NamedTuple

from gptmap.model.edits import Edits
from gptmap.model.table import Table, Task


class MatchRule(Enum):
    """How a preset's setting must relate to the model's own value: equal, at least as large, or close."""

    EQUAL = auto()
    AT_LEAST = auto()
    ADVISED = auto()  # a norm's epsilon, whose usual values give nearly the same outputs


class YamlSetting(NamedTuple):
    """One setting in an application's YAML file, and the config attribute that it corresponds to."""

    path: str
    default: object = None  # what the application assumes if its YAML file leaves the setting out
    key: str = ""  # the attribute of the family's config that it stands for, if it describes the model
    rule: MatchRule = MatchRule.EQUAL
    kind: type = int
    null_is_a_value: bool = False


class PresetFacts(NamedTuple):
    """Facts about a preset, such as whether it trains, from which gptmap infers the script that it is for."""

    file_name: str
    trains: bool
    spare_tokens: int | None  # how many more the preset's vocabulary has than the model's, if it states one
    is_classifier: bool


class YamlSchema(NamedTuple):
    """The settings of an application's config, with their paths in its YAML file and their defaults."""

    # Shared code knows these names, where they are there: the sizes, the degrees, and the options of `to_ipu`.
    settings: Mapping[str, YamlSetting]
    two_dimensional: bool = False
    # Makes the settings that have a key into a whole config.json, in place.
    complete_config: Callable[[dict[str, object]], None] | None = None
    # Tells the task that a preset is for, where the application has scripts with different layouts.
    task_of: Callable[[PresetFacts], Task] | None = None
    # The values that Graphcore's own presets give to each training script, by their paths in the YAML file.
    recipes: Mapping[Task, Mapping[str, float]] = {}

    def recipe_for(self, task: Task) -> Mapping[str, float]:
        """Return the default training settings for a task. A task without its own gets the application's main ones."""
        return self.recipes.get(task) or next(iter(self.recipes.values()))


def model_settings(keys: Mapping[str, str], layers: int, hidden: int, heads: int, vocab: int) -> dict[str, YamlSetting]:
    """Describe the YAML settings for layers, hidden size, heads and vocabulary. The arguments are their defaults."""
    return {
        "layers": YamlSetting("model.layers", layers, keys["layers"]),
        "hidden": YamlSetting("model.hidden_size", hidden, keys["hidden"]),
        "heads": YamlSetting("model.attention.heads", heads, keys["heads"]),
        "vocab": YamlSetting("model.embedding.vocab_size", vocab, keys["vocab"], MatchRule.AT_LEAST),
        "dtype": YamlSetting("model.precision", "float16", kind=str),
        "seed": YamlSetting("model.seed", kind=object),
        "dp": YamlSetting("execution.data_parallel"),
        "sequence_length": YamlSetting("model.sequence_length"),
    }


ONE_DEGREE = {"tp": YamlSetting("execution.tensor_parallel", 1)}
TWO_DEGREES = {
    "tp": YamlSetting("execution.tensor_parallel_1", 1),
    "tp2": YamlSetting("execution.tensor_parallel_2", 1),
}
ATTENTION_DEGREE = {"attention_tp": YamlSetting("execution.attention_tensor_parallel")}

# Only the applications that train have these.
TRAINING_SETTINGS = {
    "eval": YamlSetting("model.eval", kind=object),
    "dropout": YamlSetting("model.dropout_prob", kind=float),
    "beta1": YamlSetting("training.optimizer.beta1", 0.9, kind=float),
    "beta2": YamlSetting("training.optimizer.beta2", 0.999, kind=float),
    "weight_decay": YamlSetting("training.optimizer.weight_decay", 0.01, kind=float),
}


def recipe(rate: float, weight_decay: float, loss_scaling: int, **warm_up: float) -> dict[str, float]:
    """Return a script's default training settings, keyed by their paths in the YAML file."""
    return {
        "training.optimizer.learning_rate.maximum": rate,
        **{f"training.optimizer.learning_rate.{name}": length for name, length in warm_up.items()},
        TRAINING_SETTINGS["weight_decay"].path: weight_decay,
        "execution.loss_scaling": loss_scaling,
    }


class TrainingScript(NamedTuple):
    """Facts about an application's training script: whether it saves its optimizer, and how many saves it keeps."""

    optimizer_in_state: bool = True  # it lists its optimizer's variables in session.state
    kept_checkpoints: int = 1


@dataclass(frozen=True, eq=False)
class Application:
    """One of Graphcore's applications, with its variables and its graph. Several model types may run on it."""

    name: str  # of its folder, and of its drop-in module
    title: str
    table: Table  # with the Hugging Face forms of the model type that it was written for
    schemas: tuple[YamlSchema, ...]  # a second one is that of a two-dimensional sister application
    load_graph: Callable[[], Any]  # imports the class of the forward pass, which only some commands need
    training: TrainingScript | None = None  # None if it only infers
    is_rotary: bool = False  # it computes rotary tables in the model's dtype
    has_cache: Callable[[Any], bool] | None = None  # tells whether a live session has a key-value cache
    edits: Edits[Any] = field(default_factory=Edits)

    @property
    def quantizable(self) -> bool:
        return any("quantize_group" in schema.settings for schema in self.schemas)

    def schema_for(self, two_dimensional: bool) -> YamlSchema:
        return next((schema for schema in self.schemas if schema.two_dimensional == two_dimensional), self.schemas[0])
