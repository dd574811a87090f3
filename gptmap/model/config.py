"""What every family's config has. A family's subclass declares its own keys, with transformers' defaults."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Mapping

from typing_extensions import Self

from gptmap.model.arithmetic import Departure
from gptmap.model.conventions import HeadTie
from gptmap.model.dims import Sizes
from gptmap.model.layout import Layout

if TYPE_CHECKING:
    from gptmap.model.architecture import Architecture

NOT_A_KEY = {"is_key": False}  # marks a field that config.json does not have


@dataclass(frozen=True)
class ModelConfig(ABC):
    """A Hugging Face config in one canonical form, however it was spelled."""

    SIZE_KEYS: ClassVar[Mapping[str, str]]  # the key of each size that has one
    UNSEEN_KEYS: ClassVar[tuple[str, ...]]  # those that a checkpoint's shapes do not show
    ALIASES: ClassVar[Mapping[str, str]] = {}
    OTHER_DEFAULTS: ClassVar[Mapping[str, object]] = {}
    NULL_IS_A_VALUE: ClassVar[tuple[str, ...]] = ("bos_token_id", "eos_token_id", "pad_token_id")
    PROBABILITIES: ClassVar[tuple[str, ...]] = ()
    TIED_BY_DEFAULT: ClassVar[bool] = False

    architecture: Architecture = field(repr=False, compare=False, metadata=NOT_A_KEY)
    other: Mapping[str, object] = field(default_factory=dict, metadata=NOT_A_KEY)  # keys that only travel along
    classes: int = field(default=0, metadata=NOT_A_KEY)  # of the score head, if the model has one
    vocab_size: int = 0
    tie_word_embeddings: bool | None = None

    @classmethod
    def declared_keys(cls) -> dict[str, str]:
        """The declared keys, each with its annotation."""
        declared = (entry for entry in dataclasses.fields(cls) if entry.metadata.get("is_key", True))
        return {entry.name: str(entry.type) for entry in declared}

    @classmethod
    def recognises(cls, raw: Mapping[str, object]) -> bool:
        """Whether a config that names neither a model type nor a class is this family's."""
        return False

    @classmethod
    def respell(cls, given: dict[str, object], where: str) -> None:
        """Bring other spellings than plain aliases into the declared keys, in place."""
        return

    def settled(self, where: str) -> Self:
        """Fill in what follows from other keys, and refuse keys that contradict each other."""
        return self

    @abstractmethod
    def departures(self, layout: Layout | None = None) -> list[Departure]:
        """Where the config asks for other arithmetic than the application's graph does."""

    def derived_sizes(self) -> Sizes:
        return {}

    @property
    def sizes(self) -> Sizes:
        stated = {name: getattr(self, key) for name, key in self.SIZE_KEYS.items()}
        return {**stated, **self.derived_sizes(), "classes": self.classes}

    @property
    def fields(self) -> dict[str, object]:
        """As in config.json."""
        declared = {key: getattr(self, key) for key in self.declared_keys()}
        kept = {key: value for key, value in declared.items() if value is not None or key in self.NULL_IS_A_VALUE}
        return {**self.other, **kept, "model_type": self.architecture.model_type}

    @property
    def is_tied(self) -> bool:
        return self.TIED_BY_DEFAULT if self.tie_word_embeddings is None else bool(self.tie_word_embeddings)

    @property
    def default_layout(self) -> Layout:
        layouts, classes = self.architecture.table.layouts, self.other.get("architectures")
        named = [layout for layout in layouts if isinstance(classes, (list, tuple)) and layout.hf_class in classes]
        return (named or layouts)[0]

    @property
    def labels(self) -> list[str] | None:
        """The names of the classes. Empty if the config has none, and None if they are not numbered from 0."""
        labels = self.other.get("id2label", {})
        if not isinstance(labels, dict) or set(labels) != {str(number) for number in range(len(labels))}:
            return None
        return [str(labels[str(number)]) for number in range(len(labels))]

    @property
    def labelled_classes(self) -> int | None:
        """How many classes the labels ask of a new score head. A language model's placeholders ask for nothing."""
        labels = self.labels or []
        are_placeholders = labels == [f"LABEL_{number}" for number in range(len(labels))]
        if self.classes or not labels or (are_placeholders and not self.default_layout.classifies):
            return None
        return len(labels)

    @property
    def has_new_tokens(self) -> bool:
        """Whether the last rows of the embedding are the tokens that the IPU's classifier adds."""
        return False

    @property
    def vocab_without_new_tokens(self) -> int:
        classifier = self.architecture.classifier
        return self.vocab_size - (len(classifier.new_tokens) if classifier and self.has_new_tokens else 0)

    def with_new_tokens(self) -> Self:
        return self

    def updated(self, **changes: Any) -> Self:
        declared = {key: changes.pop(key) for key in self.declared_keys() if key in changes}
        return replace(self, other={**self.other, **changes}, **declared)

    def with_labels(self, labels: list[str]) -> Self:
        return self.updated(id2label={str(number): label for number, label in enumerate(labels)})

    def to_json(self, layout: Layout) -> dict[str, object]:
        """The config of this model as the layout holds it."""
        tie = self.architecture.conventions.tie
        is_tied = self.is_tied if tie is HeadTie.WHILE_EQUAL else tie is HeadTie.IN_GRAPH
        fields = {**self.fields, "architectures": [layout.hf_class], "tie_word_embeddings": is_tied}
        fields.pop("id2label", None)
        if layout.classifies:
            labels = self.labels or []
            if len(labels) != self.classes:
                labels = [f"LABEL_{number}" for number in range(self.classes)]
            fields["id2label"] = {str(number): label for number, label in enumerate(labels)}
            fields["label2id"] = {label: number for number, label in enumerate(labels)}
        return fields
