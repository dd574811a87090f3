"""What a family tells `verify` about its graph."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from typing import Callable, ClassVar, Generic, Iterator, Mapping, Sequence, TypeVar

from torch import Tensor

from gptmap.formats.stored import LazyArray
from gptmap.graphs.operations import Peaks, Replicas
from gptmap.graphs.placements import Columns, Placement, Rows
from gptmap.graphs.reference import ReferenceModel, SourceWeights
from gptmap.graphs.variables import GraphVariables

ConfigT = TypeVar("ConfigT")
MOST_TOKENS = 256


@dataclass
class StageReading:
    """How a stage's variables stand to the source, where they are not simply its values."""

    rewritten: dict[str, Tensor] = field(default_factory=dict)  # source tensors, as the graph needs them
    derived: dict[str, Tensor] = field(default_factory=dict)  # vectors, as a reader sees them: a row for each shard
    computed: set[str] = field(default_factory=set)  # those of the derived vectors that took arithmetic
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    excess: str = ""  # why the graph may differ from the source, although every element is in its place


@dataclass(frozen=True)
class Stage:
    """One step of the forward pass. The first takes the token ids, and each other the output of the one before."""

    title: str
    run: Callable[[Tensor], Tensor]  # on the sharded variables
    twin: Callable[[SourceWeights, Tensor], Tensor]  # the same step in transformers
    places: Sequence[Placement] = ()
    constants: Mapping[str, Tensor] = field(default_factory=dict)  # variables that a formula gives
    new: Sequence[str] = ()  # variables that the source lacks
    read: Callable[[SourceWeights], StageReading] = lambda _: StageReading()
    layer: int | None = None


class TokenChoice(Enum):
    """The tokens from which a session's generation chooses."""

    NONE = auto()
    SESSION = auto()  # the logits are cut off at the session's vocabulary
    PADDED = auto()


@dataclass(frozen=True)
class HeadUse:
    """What the application does with the last stage's output."""

    choice: TokenChoice = TokenChoice.SESSION
    predicts_tokens: bool = True  # and not classes
    labels_are_next_tokens: bool = True
    loss_skips_zero: bool = False
    loss_covers_padding: bool = False


@dataclass(frozen=True)
class GraphInputs:
    """What a graph is built for, apart from its config."""

    weights: Mapping[str, LazyArray]  # by their state names, without `fwd.`
    source_names: frozenset[str]
    feature_blocks: int = 1  # the second degree
    is_stock: bool = False  # where a family has a stock graph and a corrected one


class Graph(ABC, Generic[ConfigT]):
    """A family's forward pass. Its `graph.py` exports a subclass as `GRAPH`."""

    # The start of a state name that only tells the layouts apart. The graph spells the rest.
    prefixes: ClassVar[str] = r"(transformer|lm_head)\."

    def __init__(self, config: ConfigT, setting: GraphInputs) -> None:
        self.config, self.setting = config, setting
        self.state_names = {re.sub(f"^({self.prefixes})", "", name): name for name in setting.weights}
        self.variables = self.address({short: setting.weights[name] for short, name in self.state_names.items()})
        self.peaks = Peaks()
        self.replicas = Replicas(self.variables, self.peaks)

    def address(self, stored: Mapping[str, LazyArray]) -> GraphVariables:
        return GraphVariables(stored, self.setting.feature_blocks)

    @abstractmethod
    def stages(self, ids: Tensor) -> Iterator[Stage]:
        """The steps from these token ids to the output."""

    @property
    @abstractmethod
    def head(self) -> HeadUse | None:
        """What the application does with the head, or None if the output is the final norm's."""

    @property
    def most_tokens(self) -> int:
        return MOST_TOKENS

    @abstractmethod
    def build_twin(self) -> ReferenceModel:
        """transformers' model with this config's arithmetic. Raises GptmapError if the installed release cannot."""

    @cached_property
    def twin(self) -> ReferenceModel:
        return self.build_twin()

    def embedding_stage(self, variable: str, source: str) -> Stage:
        """Return a word embedding whose offsets the host subtracts."""
        return Stage(
            "The embedding",
            run=partial(self.replicas.look_up, [variable]),
            twin=lambda weights, ids: weights(source)[ids],
            places=[Rows(variable, source)],
        )

    def layer_stage(self, number: int, run: Callable[[int, Tensor], Tensor], places: Sequence[Placement]) -> Stage:
        return Stage(
            f"Layer {number}",
            run=partial(run, number),
            twin=lambda weights, x: self.twin.layer(number, weights, x),
            places=places,
            layer=number,
        )

    def norm_stage(self, run: Callable[[Tensor], Tensor], source: str, places: Sequence[Placement]) -> Stage:
        return Stage("The final norm", run, lambda weights, x: self.twin.norm(source, weights, x), places)

    def head_stage(self, name: str, source: str) -> Stage:
        """Return a head with a matrix of its own, and no bias."""
        return Stage(
            "The head",
            run=partial(self.replicas.logits, name),
            twin=lambda weights, x: x @ weights(source).T,
            places=[Columns(f"{name}.weight", source, transposed=True)],
        )

    def tied_head_stage(self, tables: Sequence[Placement]) -> Stage:
        """Return a head that is the word embedding, of which each replica holds these tables side by side."""
        return Stage(
            "The tied head",
            run=partial(self.replicas.tied_logits, [table.variable for table in tables]),
            twin=lambda weights, x: x @ weights(tables[0].sources[0]).T,
            places=tables,
        )
