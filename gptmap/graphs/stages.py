"""A forward pass as a list of stages, such as one layer, each of which can be compared with transformers' module."""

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
    """The attribute names under which a transformers model keeps its layers, norms and position embedding."""

    layers: str
    norms: tuple[str, ...]
    module: str = ""  # of the stack, in a model that has several
    positions: str = ""  # a table that a layer's input has had added already
    has_tanh_gelu: bool = True  # in place of any GELU that the config names
    has_numbered_layers: bool = False  # a layer's arithmetic may depend on its number


class TransformersModel(Protocol):
    """The interface through which `verify` runs single parts of transformers' model, such as one layer."""

    @property
    def output_scale(self) -> float:
        """The factor by which the model multiplies its hidden state before the head."""

    def layer(
        self, number: int, weights: SourceWeights, x: np.ndarray, stack: str = "", memory: np.ndarray | None = None
    ) -> np.ndarray: ...

    def norm(self, name: str, weights: SourceWeights, x: np.ndarray, stack: str = "") -> np.ndarray: ...


def is_coarse(peak: Float16Peak) -> bool:
    """Whether a recorded maximum shows logits so large that float16 cannot rank the tokens reliably."""
    return peak.place == WINNING_LOGIT and peak.value >= COARSE_LOGIT


def describe_overflow(peaks: Sequence[Float16Peak], margin: float = 1) -> str | None:
    """Return a message about the first activation that is within a factor `margin` of float16's limit, or None."""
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
    """Tells `verify` which weights of a layer a fold has changed, and what values to expect for them."""

    rewritten: dict[str, np.ndarray] = field(default_factory=dict)  # source tensors, as the graph needs them
    derived: dict[str, np.ndarray] = field(default_factory=dict)  # vectors as an export sees them, by shard
    computed: set[str] = field(default_factory=set)  # those of the derived vectors that took arithmetic
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    excess: str = ""  # why the graph may differ from the source, although every element is in its place


@dataclass(frozen=True)
class Stage:
    """One step of the forward pass, such as a layer. Its input is the token ids or the previous stage's output."""

    title: str
    run: Callable[[np.ndarray], np.ndarray]  # on the sharded variables
    in_transformers: Callable[[SourceWeights, np.ndarray], np.ndarray]  # the same step, on the source
    places: Sequence[Placement] = ()
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)  # variables that a formula gives
    new: Sequence[str] = ()  # variables that the source lacks
    read: Callable[[SourceWeights], StageReading] = lambda _: StageReading()
    layer: int | None = None


class TokenChoice(Enum):
    """Says whether a session generates tokens and, if so, whether it could pick a padding row."""

    NONE = auto()
    SESSION = auto()  # the logits are truncated at the session's vocabulary
    PADDED = auto()


@dataclass(frozen=True)
class HeadUse:
    """How an application uses the head's output: which tokens it can choose, and how it computes its loss."""

    choice: TokenChoice = TokenChoice.SESSION
    predicts_tokens: bool = True  # and not classes
    labels_are_next_tokens: bool = True
    loss_skips_zero: bool = False
    loss_covers_padding: bool = False


@dataclass(frozen=True)
class GraphInputs:
    """The inputs of a forward pass: a session's variables, and settings of that session such as its layout."""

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
        """Yield the parts of the forward pass for these token ids: the embedding, each layer, and the head."""

    @property
    @abstractmethod
    def head(self) -> HeadUse | None:
        """How the application uses the head's output, or None if the model has no head."""

    @property
    def positions(self) -> int | None:
        """The length of the longest input that the model can take, or None if there is no limit."""
        return None

    @property
    def most_tokens(self) -> int:
        return min(self.positions or MOST_TOKENS, MOST_TOKENS)

    def as_input(self, ids: np.ndarray) -> np.ndarray:
        """Adjust token ids for use as this model's input. Only T5 changes them, to end with its end token."""
        return ids

    def stages_to_continue(self, prompt: np.ndarray, continuation: np.ndarray) -> Iterator[Stage]:
        """Yield the parts of the forward pass that predict the token after these ids."""
        return self.stages(self.first_input(prompt, continuation))

    def first_input(self, prompt: np.ndarray, continuation: np.ndarray) -> np.ndarray:
        return np.concatenate([prompt, continuation])

    def run(self, stages: Iterable[Stage], x: np.ndarray, peaks: list[Float16Peak]) -> np.ndarray:
        """Run the parts of a forward pass in order, and append the largest activations of each to `peaks`."""
        with np.errstate(all="ignore"), postponed_checks():
            for stage in stages:
                x = stage.run(x)
                peaks += [Float16Peak(place, stage.layer, value) for place, value in self.peaks.take().items()]
        return x

    def embedding_stage(self, variable: str, source: str) -> Stage:
        """Return the part of a forward pass that looks tokens up in a sharded word embedding."""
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
        """Return the part of a forward pass that applies an untied language-model head without a bias."""
        return Stage(
            "The head",
            run=partial(self.replicas.logits, name),
            in_transformers=lambda weights, x: (x * self.reference.output_scale) @ weights(source).T,
            places=[Columns(f"{name}.weight", source, transposed=True)],
        )

    def tied_head_stage(self, tables: Sequence[Placement]) -> Stage:
        """Return the part of a forward pass that applies the word embedding as the language-model head."""
        return Stage(
            "The tied head",
            run=partial(self.replicas.tied_logits, [table.variable for table in tables]),
            in_transformers=lambda weights, x: x @ weights(tables[0].sources[0]).T,
            places=tables,
        )
