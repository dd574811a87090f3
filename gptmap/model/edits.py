"""The changes to a model that only some applications need."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Generic, Mapping, Protocol, TypeVar

from gptmap.model.dims import Mesh
from gptmap.tensors.matrix import Matrix

ModelT = TypeVar("ModelT")  # the logical model, which cannot be imported here since it refers to its application


class StockGraph(Protocol[ModelT]):
    """A published graph that holds some vectors as *entries*: one row for each index along `tp2`."""

    def with_bias_rows(self, model: ModelT, mesh: Mesh) -> ModelT:
        """Return a model that computes the same on this graph, whose vectors are entries."""

    def without_bias_rows(self, model: ModelT, mesh: Mesh) -> ModelT:
        """Return the ordinary model that is nearest to what this graph computes with these entries."""

    def fold_sensitivity(self, model: ModelT, mesh: Mesh) -> Mapping[str, Matrix]:
        """Bound how far rounding the model moves each element that the fold computes, in units of that rounding.

        The result has only the tensors that are folded, under transformers' names.
        """

    def unequal_biases(self, model: ModelT, mesh: Mesh) -> Mapping[str, Matrix]:
        """Return the vectors whose entries no ordinary model expresses, by transformers' names, with a row for each."""


class Classifier(Protocol[ModelT]):
    """How a language model becomes the IPU's classifier, and that one Hugging Face's."""

    @property
    def new_tokens(self) -> Mapping[str, str]:
        """The new tokens by their roles in a tokenizer, in the order of their rows."""

    @property
    def default_classes(self) -> int: ...

    @property
    def usual_vocab(self) -> int:
        """The size of the family's own tokenizer."""

    def from_model(self, model: ModelT, classes: int | None, seed: int) -> ModelT:
        """Add the new tokens and a score head, where the model lacks them."""

    def without_unused_tokens(self, model: ModelT) -> ModelT:
        """Drop the new tokens again if the optimizer's state shows that training has used none of them."""

    def without_score_bias(self, model: ModelT, dtype: str) -> ModelT:
        """Hugging Face's head has no bias."""


@dataclass(frozen=True)
class Edits(Generic[ModelT]):
    """The changes to a model that only some applications need."""

    classifier: Classifier[ModelT] | None = None
    stock_graph: StockGraph[ModelT] | None = None
    widen: Callable[[ModelT, int], ModelT] | None = None  # gives the model heads that this degree divides
    # Keeps the function, and shrinks the values at each place by at least this factor, where it can.
    rescale: Callable[[ModelT, Mapping[str, float]], ModelT] | None = None
