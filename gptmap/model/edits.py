"""Interfaces for the ways in which gptmap can rewrite a model's weights, such as making it a classifier."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Generic, Mapping, Protocol, TypeVar

from gptmap.model.dims import Mesh
from gptmap.tensors.matrix import Matrix

ModelT = TypeVar("ModelT")  # the unsharded model, which cannot be imported here since it refers to its application


class StockGraph(Protocol[ModelT]):
    """The operations that convert a model for Graphcore's two-dimensional graph, which misplaces the QKV bias.

    Each shard of heads should have its own bias. That graph instead stores `tp2` biases, called *bias rows*, and every
    shard of heads uses the same ones.
    """

    def with_bias_rows(self, model: ModelT, mesh: Mesh) -> ModelT:
        """Convert a model for the stock graph, by folding each layer's QKV bias so that all heads can share it."""

    def without_bias_rows(self, model: ModelT, mesh: Mesh) -> ModelT:
        """Merge the stock graph's copies of each QKV bias into one, changing the outputs as little as possible."""

    def fold_sensitivity(self, model: ModelT, mesh: Mesh) -> Mapping[str, Matrix]:
        """Return how much the fold can magnify the weights' rounding errors, as a bound for every element.

        The result has only the tensors that the fold changes, under transformers' names.
        """

    def unequal_biases(self, model: ModelT, mesh: Mesh) -> Mapping[str, Matrix]:
        """Return the QKV biases whose copies in a stock-graph checkpoint differ, under transformers' names."""


class Classifier(Protocol[ModelT]):
    """The operations that convert a language model to Graphcore's classifier, and export it to transformers."""

    @property
    def new_tokens(self) -> Mapping[str, str]:
        """The tokens that the classifier adds, under keys such as "pad_token", in the order of their embedding rows."""

    @property
    def default_classes(self) -> int: ...

    @property
    def usual_vocab(self) -> int:
        """The number of tokens in the family's standard tokenizer."""

    def from_model(self, model: ModelT, classes: int | None, seed: int) -> ModelT:
        """Add PAD, SEP and CLS to the embedding, and add a score head, if the model lacks them."""

    def without_unused_tokens(self, model: ModelT) -> ModelT:
        """Remove PAD, SEP and CLS from the embedding if Adam's moments show that training never used them."""

    def without_score_bias(self, model: ModelT, dtype: str) -> ModelT:
        """Fold the score head's bias into the final norm, because transformers' classifier has no such bias."""


@dataclass(frozen=True)
class Edits(Generic[ModelT]):
    """The ways in which gptmap can rewrite one family's models, such as widening them or making them classifiers."""

    classifier: Classifier[ModelT] | None = None
    stock_graph: StockGraph[ModelT] | None = None
    widen: Callable[[ModelT, int], ModelT] | None = None  # gives the model heads that this degree divides
    # Keeps the function, and shrinks the values at each place by at least this factor, where it can.
    rescale: Callable[[ModelT, Mapping[str, float]], ModelT] | None = None
