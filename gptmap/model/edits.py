"""The changes to a model that only some applications need."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Generic, Mapping, Protocol, TypeVar

from gptmap.model.dims import Mesh
from gptmap.tensors.matrix import Matrix

ModelT = TypeVar("ModelT")  # the logical model, which cannot be imported here since it refers to its application


class StockGraph(Protocol[ModelT]):
    """The operations that convert a model for Graphcore's two-dimensional graph, whose QKV bias is grouped wrongly.

    That graph stores the bias as *bias rows*: one row for each index along `tp2`, which all head groups share.
    """

    def with_bias_rows(self, model: ModelT, mesh: Mesh) -> ModelT:
        """Return an equivalent model for the stock graph, with each QKV bias stored as bias rows."""

    def without_bias_rows(self, model: ModelT, mesh: Mesh) -> ModelT:
        """Return the ordinary model that is closest to what the stock graph computes with these bias rows."""

    def fold_sensitivity(self, model: ModelT, mesh: Mesh) -> Mapping[str, Matrix]:
        """Return a bound on how much rounding the model's weights can change each folded element.

        The bounds are in units of that rounding. The result has only the folded tensors, under transformers' names.
        """

    def unequal_biases(self, model: ModelT, mesh: Mesh) -> Mapping[str, Matrix]:
        """Return the QKV biases whose rows training has made unequal, under transformers' names."""


class Classifier(Protocol[ModelT]):
    """The operations that turn a language model into Graphcore's classifier, and that into transformers' one."""

    @property
    def new_tokens(self) -> Mapping[str, str]:
        """The tokens that the classifier adds, by their tokenizer roles, in the order of their embedding rows."""

    @property
    def default_classes(self) -> int: ...

    @property
    def usual_vocab(self) -> int:
        """The number of tokens in the family's standard tokenizer."""

    def from_model(self, model: ModelT, classes: int | None, seed: int) -> ModelT:
        """Add the new tokens and a score head, where the model lacks them."""

    def without_unused_tokens(self, model: ModelT) -> ModelT:
        """Drop the new tokens again if the optimizer's state shows that training has used none of them."""

    def without_score_bias(self, model: ModelT, dtype: str) -> ModelT:
        """Fold the score head's bias into the final norm, because transformers' classifier has no such bias."""


@dataclass(frozen=True)
class Edits(Generic[ModelT]):
    """The changes to a model that only some applications need."""

    classifier: Classifier[ModelT] | None = None
    stock_graph: StockGraph[ModelT] | None = None
    widen: Callable[[ModelT, int], ModelT] | None = None  # gives the model heads that this degree divides
    # Keeps the function, and shrinks the values at each place by at least this factor, where it can.
    rescale: Callable[[ModelT, Mapping[str, float]], ModelT] | None = None
