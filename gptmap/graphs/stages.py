"""An application's graph as a list of stages, which can be run alone or beside transformers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Callable, ClassVar, Generic, Iterable, Iterator, Mapping, NamedTuple, Protocol, Sequence, TypeVar

import numpy as np

from gptmap.formats.stored import LazyArray, postponed_checks
from gptmap.graphs.operations import COARSE_LOGIT, LARGEST_FLOAT16, WINNING_LOGIT, Peaks, Replicas
from gptmap.graphs.placements import Columns, Placement, Rows
from gptmap.graphs.variables import GraphVariables
from gptmap.results.peaks import Float16Peak

ConfigT = TypeVar("ConfigT")
SourceWeights = Callable[[str], np.ndarray]  # the source's tensors in float32, by transformers' names
MOST_TOKENS = 256


class StackNames(NamedTuple):
    """Where transformers' model has one stack of layers, and what else of that stack is not to be run with a layer."""

    layers: str
    norms: tuple[str, ...]
    module: str = ""  # of the stack, in a model that has several
    positions: str = ""  # a table that a layer's input has had added already
    has_tanh_gelu: bool = True  # in place of any GELU that the config names
    has_numbered_layers: bool = False  # a layer's arithmetic may depend on its number


class TransformersModel(Protocol):
    """transformers' model, which only `verify` has. `stack` is a `StackNames.module`."""

    @property
    def output_scale(self) -> float:
        """What it multiplies the head's input by."""

    def layer(
        self, number: int, weights: SourceWeights, x: np.ndarray, stack: str = "", memory: np.ndarray | None = None
    ) -> np.ndarray: ...

    def norm(self, name: str, weights: SourceWeights, x: np.ndarray, stack: str = "") -> np.ndarray: ...


def is_coarse(peak: Float16Peak) -> bool:
    """Whether this is a winning logit so large that float16 cannot tell it from its rivals."""
    return peak.place == WINNING_LOGIT and peak.value >= COARSE_LOGIT


def describe_overflow(peaks: Sequence[Float16Peak], margin: float = 1) -> str | None:
    """Say where the values first fail to fit float16, if they do. They must fit `margin` times."""
    first = next((peak for peak in peaks if peak.value * margin > LARGEST_FLOAT16), None)
    if first:
        where = "outside the layers" if first.layer is None else f"first in layer {first.layer}"
        limit = f"the limit is {LARGEST_FLOAT16:,}"
        if first.value <= LARGEST_FLOAT16:
            limit += f", and other text can give {margin:g} times as much"
        return (
            f"Float16 overflows, {where}: {first.value:,.0f} in the {first.place}, where {limit}. "
            "An IPU would clip such values or give NaN."
        )
    coarse = next(filter(is_coarse, peaks), None)
    if coarse is None:
        return None
    return (
        f"The logits do not fit float16: a winning one has the magnitude {coarse.value:,.0f}. "
        f"From {COARSE_LOGIT} on, float16's steps are a half or more, which changes the chosen tokens."
    )


@dataclass
class StageReading:
    """How a stage's variables stand to the source, where they are not simply its values."""

    rewritten: dict[str, np.ndarray] = field(default_factory=dict)  # source tensors, as the graph needs them
    derived: dict[str, np.ndarray] = field(default_factory=dict)  # vectors, as a reader sees them: a row for each shard
    computed: set[str] = field(default_factory=set)  # those of the derived vectors that took arithmetic
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    excess: str = ""  # why the graph may differ from the source, although every element is in its place


@dataclass(frozen=True)
class Stage:
    """One step of the forward pass. The first takes the token ids, and each other the output of the one before."""

    title: str
    run: Callable[[np.ndarray], np.ndarray]  # on the sharded variables
    in_transformers: Callable[[SourceWeights, np.ndarray], np.ndarray]  # the same step, on the source
    places: Sequence[Placement] = ()
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)  # variables that a formula gives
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
    dtype: str = "float16"  # the session's, whichever the weights are given in
    vocab: int | None = None  # the tokens without padding


class Graph(ABC, Generic[ConfigT]):
    """A family's forward pass. Each application has a subclass in its `graph.py`."""

    # The start of a state name that only tells the layouts apart. The graph spells the rest.
    prefixes: ClassVar[str] = r"(transformer|lm_head)\."

    stacks: ClassVar[tuple[StackNames, ...]]
    has_encoder: ClassVar[bool] = False
    reference: TransformersModel

    def __init__(self, config: ConfigT, inputs: GraphInputs) -> None:
        self.config = config
        self.inputs = inputs
        self.state_names = {re.sub(f"^({self.prefixes})", "", name): name for name in inputs.weights}
        self.variables = self.address({short: inputs.weights[name] for short, name in self.state_names.items()})
        self.peaks = Peaks()
        self.replicas = Replicas(self.variables, self.peaks, inputs.vocab)

    def address(self, stored: Mapping[str, LazyArray]) -> GraphVariables:
        return GraphVariables(stored, self.inputs.feature_blocks)

    @abstractmethod
    def stages(self, ids: np.ndarray) -> Iterator[Stage]:
        """The steps from these token ids to the output."""

    @property
    @abstractmethod
    def head(self) -> HeadUse | None:
        """What the application does with the head, or None if the output is the final norm's."""

    @property
    def positions(self) -> int | None:
        """The longest input that it can take, if there is a limit."""
        return None

    @property
    def most_tokens(self) -> int:
        return min(self.positions or MOST_TOKENS, MOST_TOKENS)

    def as_input(self, ids: np.ndarray) -> np.ndarray:
        """Make these tokens into an input of the same length, as every real one is."""
        return ids

    def stages_to_continue(self, prompt: np.ndarray, continuation: np.ndarray) -> Iterator[Stage]:
        """Yield the stages whose last row of output scores the next token. They take `first_input`."""
        return self.stages(self.first_input(prompt, continuation))

    def first_input(self, prompt: np.ndarray, continuation: np.ndarray) -> np.ndarray:
        return np.concatenate([prompt, continuation])

    def run(self, stages: Iterable[Stage], x: np.ndarray, peaks: list[Float16Peak]) -> np.ndarray:
        """Run the stages on the variables alone, and add the largest values of each to `peaks`."""
        with np.errstate(all="ignore"), postponed_checks():
            for stage in stages:
                x = stage.run(x)
                peaks += [Float16Peak(place, stage.layer, value) for place, value in self.peaks.take().items()]
        return x

    def embedding_stage(self, variable: str, source: str) -> Stage:
        """Return a word embedding whose offsets the host subtracts."""
        return Stage(
            "The embedding",
            run=partial(self.replicas.look_up, [variable]),
            in_transformers=lambda weights, ids: weights(source)[ids],
            places=[Rows(variable, source)],
        )

    def layer_stage(
        self, number: int, run: Callable[[int, np.ndarray], np.ndarray], places: Sequence[Placement]
    ) -> Stage:
        return Stage(
            f"Layer {number}",
            run=partial(run, number),
            in_transformers=lambda weights, x: self.reference.layer(number, weights, x),
            places=places,
            layer=number,
        )

    def norm_stage(self, run: Callable[[np.ndarray], np.ndarray], source: str, places: Sequence[Placement]) -> Stage:
        return Stage("The final norm", run, lambda weights, x: self.reference.norm(source, weights, x), places)

    def head_stage(self, name: str, source: str) -> Stage:
        """Return a head with a matrix of its own, and no bias."""
        return Stage(
            "The head",
            run=partial(self.replicas.logits, name),
            in_transformers=lambda weights, x: (x * self.reference.output_scale) @ weights(source).T,
            places=[Columns(f"{name}.weight", source, transposed=True)],
        )

    def tied_head_stage(self, tables: Sequence[Placement]) -> Stage:
        """Return a head that is the word embedding, of which each replica holds these tables side by side."""
        return Stage(
            "The tied head",
            run=partial(self.replicas.tied_logits, [table.variable for table in tables]),
            in_transformers=lambda weights, x: x @ weights(tables[0].sources[0]).T,
            places=tables,
        )
