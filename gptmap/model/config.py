"""Hugging Face model types: parsing their configs, and the naming conventions of their tensors."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, ClassVar, Collection, Mapping, NamedTuple, Sequence

from typing_extensions import Self

from gptmap import limits
from gptmap.errors import GptmapError, option, warn
from gptmap.formats.stored import LazyArray
from gptmap.model.application import Application
from gptmap.model.dims import Sizes
from gptmap.model.mismatches import ConfigMismatch, Severity, canonical_activation, refused_if, scaling_kind
from gptmap.model.table import Form, Layout, Param, Role, Table, Task

NOT_A_KEY = {"is_key": False}  # marks a field that config.json does not have

# These describe a file and not the model; keeping them would make equal models convert to different bytes.
INCIDENTAL = (
    *("model_type", "dtype", "torch_dtype", "transformers_version", "transformers_weights"),
    *("num_labels", "label2id", "return_dict", "auto_map"),
)
KINDS: Mapping[str, type] = {"int": int, "float": float, "bool": bool, "str": str, "Mapping[str, object]": dict}
# transformers obeys these, and they can change any other key.
UNREAD = {
    "per_layer_config": "gives layers settings of their own; the graph's layers are all alike",
    "configuration_files": "names other configs, which transformers reads in this one's place; name one of those",
}
CACHE_KEYS = ("sliding_window", "attention_chunk_size")  # transformers' cache obeys them in any model, as it generates
ACTIVATION_KEYS = ("activation_function", "hidden_act", "dense_act_fn")
TRAINED_LENGTHS = ("max_position_embeddings", "original_max_position_embeddings")  # scaled angles may depend on them
EXACT_HALF_POSITIONS = 2048  # float16 holds every whole number up to this
SIZE_LIMITS = {"layers": limits.LAYERS, "heads": limits.HEADS}


class HeadTie(Enum):
    """Whether a family's language-model head is tied to its word embedding."""

    IN_GRAPH = auto()  # the graph uses the word embedding as its head
    NEVER = auto()  # the head is a variable, and every export has it
    WHILE_EQUAL = auto()  # the head is a variable, and a tied model stays tied until the two differ


class HfConventions:
    """How transformers names and ties the tensors of one model type.

    Names here leave out the model's prefix, and `{n}` stands for any layer's number.
    """

    prefix: ClassVar[str] = ""  # of the body's names, in a model that has a head
    tie: ClassVar[HeadTie] = HeadTie.WHILE_EQUAL
    head: ClassVar[str] = "lm_head.weight"
    buffers: ClassVar[tuple[str, ...]] = ()  # tensors that are no weights
    aliases: ClassVar[Mapping[str, str]] = {}  # a name that stands in place of the usual one
    copies: ClassVar[Mapping[str, str]] = {}  # a name that a live model has as well, for the same tensor

    def head_is_embedding(self, config: ModelConfig, names: Collection[str]) -> bool:
        """Whether to use the embedding as the head, if a file has no head."""
        return config.is_tied

    def embedding_is_head(self, config: ModelConfig) -> bool:
        """Whether to use the head as the embedding, if a file has no embedding."""
        return config.is_tied

    def parameter_orders(self, names: Sequence[str]) -> list[list[str]]:
        """Return the parameter names in each order that `model.parameters()` has had in transformers, newest first."""
        return [list(names)]

    def live_head(self) -> str:
        """Return the head's name in a state dict of the installed transformers."""
        return self.head

    def embedded_config(self, saved: Mapping[object, object]) -> Mapping[str, object] | None:
        """Return the config that a training script saved among its tensors, if it did."""
        return None

    def omitted(self, saved: Mapping[object, object], config: ModelConfig) -> Collection[str]:
        """Return the names of tensors to fill with zeros, such as the biases that nanoGPT can train without."""
        return ()

    def flipped(self, tensors: Mapping[str, LazyArray], config: ModelConfig) -> Collection[str]:
        """Return the names of the matrices that this file stores transposed, compared with transformers."""
        return ()


@dataclass(frozen=True)
class ModelConfig:
    """A parsed Hugging Face config. Different spellings of the same settings give equal objects."""

    SIZE_KEYS: ClassVar[Mapping[str, str]]  # the key of each size that has one
    UNSEEN_KEYS: ClassVar[tuple[str, ...]]  # the keys whose values a checkpoint's shapes do not show
    INERT_KEYS: ClassVar[tuple[str, ...]] = ("vocab_size", "tie_word_embeddings")  # these do not affect `arithmetic`
    ALIASES: ClassVar[Mapping[str, str]] = {}
    OTHER_DEFAULTS: ClassVar[Mapping[str, object]] = {}
    NULL_IS_A_VALUE: ClassVar[tuple[str, ...]] = ("bos_token_id", "eos_token_id", "pad_token_id")
    PROBABILITIES: ClassVar[tuple[str, ...]] = ()
    TIED_BY_DEFAULT: ClassVar[bool] = False
    LENGTH_ADVICE: ClassVar[str] = ""  # another way to run long sequences in float16

    model_type: ModelType = field(repr=False, compare=False, metadata=NOT_A_KEY)
    other: Mapping[str, object] = field(default_factory=dict, metadata=NOT_A_KEY)  # keys that are only copied
    classes: int = field(default=0, metadata=NOT_A_KEY)  # of the score head, if the model has one
    # Its tokenizer has tokens of its own in the rows that a classifier's new tokens would have.
    owns_last_rows: bool = field(default=False, compare=False, metadata=NOT_A_KEY)
    as_given: Mapping[str, object] = field(default_factory=dict, repr=False, compare=False, metadata=NOT_A_KEY)
    vocab_size: int = 0
    tie_word_embeddings: bool | None = None

    @classmethod
    @lru_cache(maxsize=None)
    def declared_keys(cls) -> dict[str, type]:
        """Return the config.json keys that this class has fields for, each with the type of its values."""
        declared = (entry for entry in dataclasses.fields(cls) if entry.metadata.get("is_key", True))
        # An annotation that is not in the table fails here, so that no key goes unchecked.
        return {entry.name: KINDS[str(entry.type).replace(" | None", "")] for entry in declared}

    @classmethod
    def recognises(cls, raw: Mapping[str, object]) -> bool:
        """Whether a config without a model_type or a class name belongs to this family."""
        return False

    @classmethod
    def normalise(cls, given: dict[str, object], where: str) -> None:
        """Rename the keys of a raw config, in place, from those of any transformers release to this class's fields."""
        return

    def validated(self, where: str) -> Self:
        """Return the config with its derived settings filled in. Refuse settings that contradict each other."""
        return self

    def mismatches(self, layout: Layout | None = None) -> list[ConfigMismatch]:
        """List the settings of this config that Graphcore's graph does not support."""
        return [
            *refused_if(not self._is_causal, "is_causal", "is_causal is not true; the graph's attention is causal"),
            *(entry for key in UNREAD for entry in refused_if(self.other.get(key), key, f"{key} {UNREAD[key]}")),
        ]

    def length_mismatches(self, length: int | None, dtype: str) -> list[ConfigMismatch]:
        """List the reasons why a session of this sequence length would compute the model wrongly."""
        texts = {}
        if self.window and length is None:
            texts["sliding_window"] = (
                f"sliding_window is {self.window}, and the graph has no window, so it is exact only for a session "
                f"that is no longer. Give the session's length with {option('sequence_length')}"
            )
        elif self.window and length and length > self.window:
            texts["sliding_window"] = f"sliding_window is {self.window}; the graph attends to all {length} positions"
        if self.model_type.application.is_rotary and dtype == "float16" and (length or 0) > EXACT_HALF_POSITIONS:
            texts["sequence_length"] = (
                f"the sequence_length is {length}; in float16, the graph's rotary tables round every position beyond "
                f"{EXACT_HALF_POSITIONS}. Use {option('dtype', 'float32')}, or a shorter session{self.LENGTH_ADVICE}"
            )
        return [ConfigMismatch(key, None, Severity.ADAPT, text) for key, text in texts.items()]

    @property
    def _is_causal(self) -> bool:
        return bool(self.other.get("is_causal", True))

    def arithmetic(self) -> dict[str, object]:
        """Return the settings that affect the model's outputs, in a form in which two configs can be compared."""
        values = {key: getattr(self, key) for key in self.declared_keys() if key not in self.INERT_KEYS}
        values.update({key: canonical_activation(values[key]) for key in values if key in ACTIVATION_KEYS})
        undeclared = {key: self.other.get(key) or None for key in (*UNREAD, *CACHE_KEYS)}
        return {**undeclared, **values, "is_causal": self._is_causal}

    def oldest_transformers(self) -> tuple[str, str]:
        """Return the first release of transformers that supports this model, and its name for an error message."""
        return self.model_type.classes.since, f"a {self.model_type.title}"

    def translate(self, given: dict[str, object]) -> None:
        """Rewrite a raw config in place, so that newer releases of transformers accept it."""
        return

    @property
    def window(self) -> int | None:
        """The size of the sliding attention window, or None if the model has none."""
        return None

    @property
    def trained_length(self) -> int | None:
        """The longest input that a model with rotary positions is meant for. It is None for other models."""
        return None

    @property
    def dropout(self) -> object:
        """The model's dropout, as the single probability that Graphcore's applications use for all layers."""
        return None

    def derived_sizes(self) -> Sizes:
        return {}

    @property
    def sizes(self) -> Sizes:
        stated = {name: getattr(self, key) for name, key in self.SIZE_KEYS.items()}
        return {**stated, **self.derived_sizes(), "classes": self.classes}

    @property
    def fields(self) -> dict[str, object]:
        """The config as the dict that config.json would hold."""
        declared = {key: getattr(self, key) for key in self.declared_keys()}
        kept = {key: value for key, value in declared.items() if value is not None or key in self.NULL_IS_A_VALUE}
        return {**self.other, **kept, "model_type": self.model_type.name}

    @property
    def is_tied(self) -> bool:
        return self.TIED_BY_DEFAULT if self.tie_word_embeddings is None else bool(self.tie_word_embeddings)

    @property
    def default_layout(self) -> Layout:
        layouts = self.model_type.table.layouts
        classes = self.other.get("architectures")
        named = map(str, classes) if isinstance(classes, (list, tuple)) else ()
        # A wrapper's class, such as optimum-graphcore's, has its own prefix before transformers' name.
        matching = (layout for name in named for layout in layouts if name.endswith(self.model_type.hf_class(layout)))
        return next(matching, layouts[0])

    @property
    def labels(self) -> list[str] | None:
        """The names of the classes, in order.

        It is empty without `id2label`, and None if its keys are not 0, 1, 2...
        """
        labels = self.other.get("id2label", {})
        if not isinstance(labels, dict) or set(labels) != {str(number) for number in range(len(labels))}:
            return None
        return [str(labels[str(number)]) for number in range(len(labels))]

    @property
    def class_names(self) -> list[str]:
        """The name of each of a classifier's classes.

        They are LABEL_0 and so on if the config does not name them all.
        """
        labels = self.labels or []
        return labels if len(labels) == self.classes else [f"LABEL_{number}" for number in range(self.classes)]

    @property
    def labelled_classes(self) -> int | None:
        """The number of classes that the config implies for a new score head, or None if it implies none."""
        labels = self.labels or []
        are_placeholders = labels == [f"LABEL_{number}" for number in range(len(labels))]
        if self.classes or (are_placeholders and not self.default_layout.classifies):
            return None
        # transformers saves no labels for its default of two. The application's own classifier has another default.
        return len(labels) or (None if self.has_new_tokens else 2)

    @property
    def has_new_tokens(self) -> bool:
        """Whether the vocabulary ends with the PAD, SEP and CLS tokens that Graphcore's classifier adds."""
        return False

    @property
    def vocab_without_new_tokens(self) -> int:
        return self.vocab_size

    def with_new_tokens(self) -> Self:
        return self

    def updated(self, **changes: Any) -> Self:
        declared = {key: changes.pop(key) for key in self.declared_keys() if key in changes}
        return replace(self, other={**self.other, **changes}, **declared)

    def with_labels(self, labels: list[str]) -> Self:
        return self.updated(id2label={str(number): label for number, label in enumerate(labels)})

    def to_json(self, layout: Layout) -> dict[str, object]:
        """Return the config.json of this model, with the class and the labels that suit this layout."""
        tie = self.model_type.conventions.tie
        is_tied = self.is_tied if tie is HeadTie.WHILE_EQUAL else tie is HeadTie.IN_GRAPH
        fields = {**self.fields, "architectures": [self.model_type.hf_class(layout)], "tie_word_embeddings": is_tied}
        fields.pop("id2label", None)
        if layout.classifies:
            labels = self.class_names
            fields["id2label"] = {str(number): label for number, label in enumerate(labels)}
            fields["label2id"] = {label: number for number, label in enumerate(labels)}
        return fields


@dataclass(frozen=True)
class ScalableRotaryConfig(ModelConfig):
    """The config of a family that has rotary positions and supports `rope_scaling`."""

    DEFAULT_POSITIONS: ClassVar[int] = 2048  # transformers' max_position_embeddings

    rope_scaling: Mapping[str, object] | None = None

    @property
    def rotary_scaling(self) -> dict[str, object]:
        """The config's `rope_scaling`, plus keys such as `max_position_embeddings` that some scalings use."""
        if not self.rope_scaling:
            return {}
        lengths = {key: self.other[key] for key in TRAINED_LENGTHS if key in self.other}
        return {"max_position_embeddings": self.DEFAULT_POSITIONS, **self.rope_scaling, **lengths}

    @property
    def trained_length(self) -> int | None:
        stated = self.other.get("max_position_embeddings", self.DEFAULT_POSITIONS)
        length = limits.check_size("max_position_embeddings", stated, limits.DIMENSION)
        scaling = self.rope_scaling or {}
        factor = scaling.get("factor")
        if not isinstance(factor, (int, float)):
            return length
        # Some scaled models state their original length here, and others the stretched one.
        original = scaling.get("original_max_position_embeddings")
        return max(length, int(factor * (original if isinstance(original, int) else length)))

    def arithmetic(self) -> dict[str, object]:
        values = super().arithmetic()
        if self.rope_scaling and scaling_kind(self.rope_scaling) != "linear":
            values["rope_scaling"] = self.rotary_scaling
        return values

    def oldest_transformers(self) -> tuple[str, str]:
        if self.rope_scaling and scaling_kind(self.rope_scaling) == "yarn":
            return "4.57", f"a {self.model_type.title} with YaRN scaling"
        if self.rope_scaling:
            return max(super().oldest_transformers(), ("4.45", f"a {self.model_type.title} with rope_scaling"))
        return super().oldest_transformers()


class HfClasses(NamedTuple):
    """The names of transformers' classes for one model type."""

    language_model: str
    body: str
    classifier: str = ""
    since: str = "4.18"  # the first release that has them as they are today


@dataclass(frozen=True, eq=False)
class ModelType:
    """A Hugging Face `model_type`, and the application that it runs on."""

    name: str
    title: str
    application: Application
    config: type[ModelConfig]
    conventions: HfConventions
    classes: HfClasses
    forms: Mapping[str, Form] = field(default_factory=dict)  # of the rows that it stores otherwise than the table says
    added_rows: tuple[Param, ...] = ()  # of each layer, for an adapted graph
    variant_of: str = ""  # the type that has the very same models under another name

    @property
    def plain_name(self) -> str:
        """The name of the model type, or of its parent type if it is only a variant."""
        return self.variant_of or self.name

    @cached_property
    def table(self) -> Table:
        return self.application.table.with_layer_rows(self.forms, self.added_rows)

    @property
    def head_is_tied(self) -> bool:
        return self.conventions.tie is HeadTie.IN_GRAPH

    @cached_property
    def embedding_name(self) -> str:
        return str(self.table.hf_name(Role.WORD_EMBEDDING))

    @cached_property
    def head_names(self) -> frozenset[str]:
        """The names of the head's tensors, which are saved without the model's prefix."""
        own = (name for layout in self.table.layouts for param in layout.head for name in param.form.names)
        return frozenset((self.conventions.head, *own))

    def saved_name(self, name: str, has_head: bool) -> str:
        return self.conventions.prefix + name if has_head and name not in self.head_names else name

    def hf_class(self, layout: Layout) -> str:
        if layout.predicts_tokens:
            return self.classes.language_model
        return self.classes.classifier if layout.classifies else self.classes.body

    def layout_named(self, name: str) -> Layout:
        for layout in self.table.layouts:
            if layout.name == name:
                return layout
        names = ", ".join(dict.fromkeys(layout.name for layout in self.table.layouts))
        raise GptmapError(f"{self.title} has no layout {name!r}.\nIts layouts: {names}.")

    def layout_for(self, task: Task) -> Layout:
        """Return the layout for this task, or the default one if there is none."""
        return next((layout for layout in self.table.layouts if layout.task is task), self.table.layouts[0])


def parse_as(model_type: ModelType, raw: Mapping[str, object], where: str, is_recorded: bool) -> ModelConfig:
    """Parse and validate a config as this model type.

    A config from gptmap.json is validated less strictly, so that the checkpoints of earlier releases still open.
    """
    config_class = model_type.config
    nullable = (*config_class.NULL_IS_A_VALUE, "is_causal")
    given = {key: value for key, value in raw.items() if value is not None or key in nullable}
    config_class.normalise(given, where)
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
        kind = config_class.declared_keys()[key]
        if value is not None and kind is int:
            declared[key] = limits.check_size(f"{key} in {where}", value, size_limits.get(key, limits.DIMENSION))
        elif value is not None and not is_recorded:
            _check_kind(f"{key} in {where}", value, kind)
    other = {**config_class.OTHER_DEFAULTS, **kept}
    return config_class(model_type, other=other, as_given=raw, **declared).validated(where)


def _resolve_aliases(given: dict[str, object], aliases: Mapping[str, str], where: str) -> None:
    for alias, key in aliases.items():
        if alias in given:
            value = given.pop(alias)
            if given.setdefault(key, value) != value:
                raise GptmapError(f"{where} says both {key} = {given[key]} and {alias} = {value}. Remove one.")


def _read_labels(given: dict[str, object]) -> None:
    labels = given.get("id2label")
    numbers = given.get("label2id")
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


def _check_kind(what: str, value: object, kind: type) -> None:
    if kind is float and not (isinstance(value, Real) and not value < 0 and value < math.inf):
        raise GptmapError(f"{what} is {value!r}; it must be a number, and not negative.")
    if kind is bool and value not in (True, False):
        raise GptmapError(f"{what} is {value!r}; it must be true or false.")
    if kind is str and not isinstance(value, str):
        raise GptmapError(f"{what} is {value!r}; it must be text.")


def check_divides(config: ModelConfig, divisor_key: str, key: str, where: str) -> None:
    divisor = getattr(config, divisor_key)
    number = getattr(config, key)
    if number % divisor:
        raise GptmapError(f"In {where}, {divisor_key} = {divisor} does not divide {key} = {number}.")
